"""The library versions in each release of NVIDIA's Triton container."""

import functools
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

DEFAULT_RELEASE = "26.08"


@dataclass(frozen=True)
class Release:
    tag: str
    onnx_ir: int
    onnx_opset: int
    tensorrt: str | None = None
    onnxruntime: str | None = None
    torch: str | None = None

    @property
    def server_image(self) -> str:
        return f"nvcr.io/nvidia/tritonserver:{self.tag}-py3"

    @property
    def builder_base(self) -> str:
        return f"nvcr.io/nvidia/pytorch:{self.tag}-py3"


@functools.cache
def known_releases() -> dict[str, Release]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    return {tag: Release(tag, **row) for tag, row in table.items()}


def find_release(tag: str) -> Release:
    known = known_releases()
    if not re.fullmatch(r"\d\d\.(0[1-9]|1[0-2])", tag) or tag < min(known):
        raise ValueError(f'expected a container release from {min(known)} on, such as "{DEFAULT_RELEASE}"')
    # A later ONNX Runtime loads whatever an earlier one did.
    newest = known[max(known)]
    return known.get(tag) or Release(tag, newest.onnx_ir, newest.onnx_opset)
