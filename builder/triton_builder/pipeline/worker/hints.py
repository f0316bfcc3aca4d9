"""Remembers what a build learnt of a model, for the next one with other weights. That one is checked in full."""

import inspect
from contextlib import suppress
from pathlib import Path

from triton_builder.core.contract import Frozen
from triton_builder.formats.request import ExportRequest
from triton_builder.spec.schema import SERVING_KEYS
from triton_builder.system.cache.store import Cache
from triton_builder.system.digests import digest_of
from triton_builder.system.files import write_atomically


class Hint(Frozen):
    route: str | None = None
    keep_fp32: list[str] = []
    wide_results: bool = True


def hint_file(cache: Cache, request: ExportRequest) -> Path:
    """Its name follows the model's settings, its code and the shapes of its weights, and not their values."""
    module, files = request.call.module, set[str | None]()
    for kind in {type(layer) for layer in module.modules()}:
        with suppress(TypeError, OSError):  # a class with no file
            files.add(inspect.getsourcefile(kind))
    code = sorted(str(cache.digests.file(Path(file))) for file in files if file)
    shapes = [[name, list(weight.shape)] for name, weight in module.named_parameters()]
    settings = request.model.model_dump(exclude={*SERVING_KEYS, "source"})
    return cache.folder / "hints" / digest_of([settings, request.contract, shapes, code, request.target.gpu])[:32]


def read_hint(file: Path) -> Hint:
    with suppress(OSError, ValueError):
        return Hint.model_validate_json(file.read_bytes())
    return Hint()


def write_hint(file: Path, hint: Hint) -> None:
    write_atomically(file, hint.model_dump_json().encode())
