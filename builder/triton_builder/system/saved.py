"""Reads the results that `bench`, `tune` and `diff` have saved."""

import json
import os
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from triton_builder.core.errors import InputError

Document = TypeVar("Document", bound=BaseModel)


def read_saved(kind: type[Document], path: Path, command: str) -> Document:
    try:
        fields = json.loads(path.read_bytes())
        if fields["format_version"] != kind.model_fields["format_version"].default:
            raise InputError(f"{path} has format {fields['format_version']}", "Upgrade triton-builder.")
        return kind.model_validate(fields)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a result of {command}", f"Write one with {command} --save.") from error


def require_room_to_save(kind: type[BaseModel], path: Path, command: str) -> None:
    """Refuses to overwrite any file but earlier results. It is called before anything is measured."""
    if os.path.lexists(path):
        try:
            read_saved(kind, path, command)
        except InputError:
            raise InputError(f"{path} exists, and is not a result of {command}", "Choose another --save.") from None
