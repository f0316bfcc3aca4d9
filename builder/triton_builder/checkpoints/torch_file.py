"""A state dict written by torch.save."""

import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch

from triton_builder.errors import InputError, abridge

SAVE_WEIGHTS = "Save the weights alone: torch.save(model.state_dict(), path)."


def read(path: Path) -> Mapping[str, torch.Tensor]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can raise nearly anything
        if isinstance(error, pickle.UnpicklingError) and (needed := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(f"loading it would run code ({needed[1]})", SAVE_WEIGHTS) from error
        raise InputError("not a whole file of weights from torch.save", "Copy or save it again.") from error
    if not isinstance(content, Mapping):
        raise InputError(f"it holds a {type(content).__name__}, not a state dict", SAVE_WEIGHTS)
    if others := [str(key) for key, value in content.items() if not isinstance(value, torch.Tensor)]:
        raise InputError(f"it is not a flat state dict; these are not tensors: {abridge(others)}", SAVE_WEIGHTS)
    return content
