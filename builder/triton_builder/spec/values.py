"""Defines the value types of a spec, each accepting its common spellings."""

import itertools
import re
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat

from triton_builder.core.axes import normalized
from triton_builder.core.errors import suggest
from triton_builder.core.fields import _path, matching
from triton_builder.core.gpu import COMPUTE_CAPABILITIES
from triton_builder.core.releases import find_release

FUNCTION = r"[^\0]+:[\w.]+"
FLOAT_NAMES = {
    "fp16": ("float16", "half"),
    "bf16": ("bfloat16",),
    "fp32": ("float32", "float", "single"),
    "fp64": ("float64", "double"),
}
PRECISION_ALIASES = {alias: short for short, aliases in FLOAT_NAMES.items() for alias in aliases}
DTYPE_ALIASES = {alias: names[0] for short, names in FLOAT_NAMES.items() for alias in (short, *names)} | {
    "long": "int64",
    "str": "string",
    "bytes": "string",
}


def one_of(choices: Any, aliases: Mapping[str, str] | None = None) -> BeforeValidator:
    """Accepts one of the choices in any letter case, under its aliases, and with torch's or Triton's prefix."""

    def normalize(value: object) -> str:
        text = str(value).strip().lower().removeprefix("torch.").removeprefix("type_")
        text = (aliases or {}).get(text, text)
        if text not in (allowed := typing.get_args(choices)):
            raise ValueError(f"{value!r} is not known; {suggest(text, allowed)}")
        return text

    return BeforeValidator(normalize)


def shorthand(short: type, long: Any, *keys: str) -> BeforeValidator:
    """Let a bare value stand for a mapping that gives it to `keys`."""
    return BeforeValidator(
        lambda value: dict.fromkeys(keys, value) if isinstance(value, short) else value,
        json_schema_input_type=short | long,
    )


def _release_tag(value: object) -> str:
    # YAML reads an unquoted 25.10 as the number 25.1.
    return find_release(f"{value:.2f}" if isinstance(value, float) else str(value)).tag


def _checked_config(fields: dict[str, Any]) -> dict[str, Any]:
    from triton_builder.spec.passthrough import parse_passthrough  # protobuf is slow to import

    parse_passthrough(fields)
    return fields


def _gpu_types(value: object) -> object:
    """Parses `gpus`: a list of known GPU types, or a mapping from each type to its compute capability."""
    if isinstance(value, list):
        for name in [str(name) for name in value if str(name) not in COMPUTE_CAPABILITIES]:
            hint = suggest(name.upper(), COMPUTE_CAPABILITIES)
            raise ValueError(f"'{name}' is not known; {hint} For any other, write a mapping: {{NAME: 8.9}}")
        value = {name: COMPUTE_CAPABILITIES[name] for name in value}
    if not isinstance(value, dict):
        raise ValueError("expected a list such as [L4, H100], or a mapping to compute capabilities")
    types = {name: str(capability) for name, capability in value.items()}  # YAML reads 8.9 as a number
    for (one, capability), (other, same) in itertools.combinations(types.items(), 2):
        if capability == same:
            raise ValueError(f"{one} and {other} both have compute capability {same}, so they share a plan; keep one")
    return types


def example_kind(written: str) -> Literal["function", "file", "folder"]:
    if written.endswith((".npz", ".safetensors")):
        return "file"
    return "function" if re.fullmatch(FUNCTION, written) else "folder"


def _example_sources(value: str | list[str]) -> str | list[str]:
    listed = [value] if isinstance(value, str) else value
    for written in listed:
        if example_kind(written) == "folder" and written.endswith((".py", ".npy", ".json", ".pt")):
            raise ValueError(f"{written!r} is not FILE.py:NAME, a .safetensors or .npz file, or a folder of requests")
    kinds = [kind for kind in map(example_kind, listed) if kind != "folder"]
    if "function" in kinds and len(kinds) > 1:
        raise ValueError("a function goes with folders of requests, but not with files or another function")
    return value


Identifier = Annotated[str, matching(r"[A-Za-z_][A-Za-z0-9_]{0,127}", "letters, digits and '_', not led by a digit")]
ModelName = Annotated[str, matching(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}", "letters and digits, then also '_', '.', '-'")]
AttributePath = Annotated[str, matching(r"\w+(\(\))?(\.\w+(\(\))?)*", "a path such as a.b or encoder_jit()")]
KeyParts = Annotated[str, matching(r"[^.]+(\.[^.]+)*", "whole parts of a key, such as blocks.*.attn")]
FileTemplate = Annotated[
    str,
    matching(
        r"(?!\.)([^/\\\0{}]|\{(model|checkpoint|weights)\})+", "a file's name, with {model}, {checkpoint} or {weights}"
    ),
]
Function = Annotated[str, AfterValidator(_path), matching(FUNCTION, "FILE.py:NAME or package.module:NAME")]
ExampleSource = Annotated[str, AfterValidator(_path), matching(r"[^\0]+", "a function, a file or a folder")]
ExampleSources = Annotated[ExampleSource | list[ExampleSource], AfterValidator(_example_sources)]
SourceLine = Annotated[str, matching(r"[^\0]+:[1-9]\d*", "a file and a line, such as model.py:31")]
Count = Annotated[int, Field(strict=True, gt=0, lt=2**31)]
Size = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
NamedAxis = Annotated[str, AfterValidator(normalized)]
Tolerance = Annotated[FiniteFloat, Field(gt=0, lt=1)]
Passthrough = Annotated[dict[str, Any], AfterValidator(_checked_config)]
ReleaseTag = Annotated[str, BeforeValidator(_release_tag, json_schema_input_type=str | float)]
GpuTypes = Annotated[
    dict[ModelName, Annotated[str, matching(r"[1-9]\d?\.\d", "a compute capability such as 8.9")]],
    BeforeValidator(_gpu_types, json_schema_input_type=list[str] | dict[str, str | float]),
]
