"""Saves and reads a failing input, with all that `triton-builder replay` needs to try it again."""

import json
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path

from triton_builder.core.cases import Case
from triton_builder.core.errors import InputError
from triton_builder.core.gpu import Target
from triton_builder.system.case_files import write_cases
from triton_builder.system.digests import digest_of

INPUT = "case.safetensors"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Failure:
    spec: str
    overrides: list[str]
    model: str
    target: Target
    scalars: list[str]  # inputs of rank 0, which the file holds as [1]


def save_failure(cache: Path, failure: Failure, case: Case) -> str:
    """Saves a failing case in the cache, and returns the message that says how to replay it."""
    folder = cache / "failures" / f"{failure.model}-{digest_of(asdict(failure))[:8]}"
    folder.mkdir(parents=True, exist_ok=True)
    write_cases(folder / INPUT, [case])
    (folder / "failure.json").write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(failure)}))
    return f"The failing input is saved. To try it again: triton-builder replay {shlex.quote(str(folder))}"


def read_failure(folder: Path) -> Failure:
    try:
        fields = json.loads((folder / "failure.json").read_bytes())
        if fields.pop("format_version") != FORMAT_VERSION or not (folder / INPUT).is_file():
            raise ValueError("another format, or no input")
        return Failure(**fields)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder} is not a saved failure ({error})", "A failed build prints the folder.") from error
