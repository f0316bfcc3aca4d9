"""Reads the labels of a model's outputs, and writes them as Triton's classification extension takes them."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from triton_builder.core.contract import BATCH, Contract
from triton_builder.core.errors import InputError, at, suggest
from triton_builder.spec.project import Project
from triton_builder.spec.schema import OWN_LABELS
from triton_builder.system.cache.store import LABELS


def labels_of(project: Project, name: str, transformers_model: Any) -> dict[str, list[str]]:
    labels = {}
    for output, given in project.spec.models[name].labels.items():
        with at(f"labels.{output}"):
            if given != OWN_LABELS:
                labels[output] = _lines(project.path(given)) if isinstance(given, str) else list(map(str, given))
            elif transformers_model is None:
                raise InputError(f"{OWN_LABELS} needs a 'huggingface' source", "Give a list, or a file of them.")
            else:
                labels[output] = [str(label) for _, label in sorted(transformers_model.config.id2label.items())]
    return labels


def _lines(file: Path) -> list[str]:
    try:
        return [line.strip() for line in file.read_text("utf-8-sig").rstrip().split("\n")]
    except UnicodeDecodeError as error:
        raise InputError(
            f"{file.name} is not UTF-8: {error.reason} at byte {error.start}", "Save it as UTF-8."
        ) from None


def require_fitting(labels: Mapping[str, Sequence[str]], contract: Contract) -> None:
    shapes = {tensor.name: list(tensor.shape) for tensor in contract.for_clients.outputs}
    for output, own in labels.items():
        if output not in shapes:
            raise InputError(f"labels: there is no output '{output}'; {suggest(output, shapes)}")
        if shapes[output] not in ([BATCH, len(own)], [1, len(own)], [len(own)]):
            raise InputError(f"labels: there are {len(own)} for '{output}', whose shape is {shapes[output]}")


def write_labels(folder: Path, labels: Mapping[str, Sequence[str]]) -> None:
    """A file's name has its digest, since deployed versions share the folder."""
    for output, own in labels.items():
        content = "".join(" ".join(label.splitlines()) + "\n" for label in own).encode()
        (folder / f"{LABELS}{output}.{hashlib.sha256(content).hexdigest()[:16]}.txt").write_bytes(content)
