"""Captures a module with torch.export, compiles it with AOTInductor, and runs the package."""

import functools
import os
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._inductor
from torch._inductor import config, cpp_builder

from triton_builder.core.cases import Arrays
from triton_builder.core.contract import Contract, Dim
from triton_builder.core.errors import MachineError
from triton_builder.core.evidence import Artifact
from triton_builder.core.runner import Runner
from triton_builder.formats.aoti import Aoti
from triton_builder.formats.aoti.bounds import check_indices, compiling_size_checks
from triton_builder.formats.aoti.decompositions import exact_decompositions
from triton_builder.formats.base import Route
from triton_builder.formats.request import ExportRequest
from triton_builder.sources.eager.tensors import to_arrays, to_tensors
from triton_builder.system.digests import digest_of

# By architecture: -march, the vector width, and a description for the notes. The default, the build machine's own
# CPU, would cause SIGILL on an older one.
PROCESSORS = {
    "x86_64": ("x86-64-v3", 256, "an x86-64 processor with AVX2"),
    "aarch64": ("armv8-a", 128, "a 64-bit Arm processor"),
}
INDEXING = re.compile(r"embedding|index|gather|scatter|take|one_hot")


def routes(request: ExportRequest) -> dict[str, Route]:
    """Returns two routes. The first proves the graph for every size; the second relies on the checks for that."""
    if platform.machine() not in PROCESSORS:
        raise MachineError(f"format aoti is built on {' and '.join(PROCESSORS)}, and this is {platform.machine()}")
    return {
        "export": Route(functools.partial(_export, whole_range=True)),
        "export with guards": Route(functools.partial(_export, whole_range=False), ["size condition"]),
    }


def _export(request: ExportRequest, folder: Path, *, whole_range: bool) -> Artifact:
    dims = {name: _symbol(name, dim) for name, dim in request.contract.dims.items()} if whole_range else {}
    shapes = tuple(
        {axis: dims.get(name, torch.export.Dim.AUTO) for axis, name in tensor.dynamic_axes.items()}
        for tensor in request.contract.inputs
    )
    # Inductor keeps compiled code between builds. In this folder it is not mistaken for a dependency of the model.
    inductor_cache = {"TORCHINDUCTOR_CACHE_DIR": str(request.target.timings / digest_of(torch.__version__)[:32])}
    with request.exporting(), mock.patch.dict(os.environ, inductor_cache), _any_convolution():
        program = torch.export.export(
            request.module(), request.example_tensors(), dynamic_shapes=(shapes,), strict=False
        )
        check_indices(program, request.contract)
        with compiling_size_checks(request.contract):
            compile_package(program, folder / "model.pt2")
    gpu = f" and {request.target.gpu}" if request.target.gpu else ""
    version = ".".join(torch.__version__.split(".")[:2])
    note = f"The package is compiled code: it needs torch {version}, Linux, {PROCESSORS[platform.machine()][2]}{gpu}."
    uses_cudnn = any(re.search("conv|lstm|gru|rnn", str(node.target)) for node in program.graph.nodes)
    return Artifact(
        platform="torch_aoti", tf32="server" if uses_cudnn and not request.model.tf32 else None, notes=[note]
    )


def compile_package(program: torch.export.ExportedProgram, path: Path) -> None:
    with _any_processor(), exact_decompositions():
        torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=_settings(program))


@contextmanager
def _any_convolution() -> Iterator[None]:
    """Leaves the choice of a CPU convolution's kernel to run time.

    PyTorch makes that choice by the batch and the image's size, and a package would refuse the sizes of another kernel.
    """
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), torch.backends.nnpack.flags(enabled=False):
        yield


def _any_processor() -> AbstractContextManager[Any]:
    """Sets -march to the architecture's baseline."""
    march = PROCESSORS[platform.machine()][0]
    if hasattr(config.cpp, "march"):
        setting: AbstractContextManager[Any] = config.patch({"cpp.march": march})
        return setting
    # torch 2.11, which Triton 26.03 has, lacks that setting and always passes -march=native.
    own_flags = cpp_builder._get_optimization_cflags

    def flags(*arguments: Any) -> tuple[list[str], list[str]]:
        compiling, linking = own_flags(*arguments)
        return [f"march={march}" if flag == "march=native" else flag for flag in compiling], linking

    return mock.patch.object(cpp_builder, "_get_optimization_cflags", flags)


def _symbol(name: str, dim: Dim) -> Any:
    if dim.min == dim.max:
        return torch.export.Dim.STATIC
    index = torch.export.Dim(f"dim_{name}", min=dim.min // dim.step, max=dim.max // dim.step)
    return index if dim.step == 1 else dim.step * index + dim.min % dim.step


def _settings(program: torch.export.ExportedProgram) -> dict[str, object]:
    _, width, _ = PROCESSORS[platform.machine()]
    settings: dict[str, object] = {
        "cpp.simdlen": width,
        "aot_inductor.check_lowerbound": False,  # the check assumes that every dim is at least 2
        "aot_inductor.precompile_headers": False,  # they would be kept outside the cache
        "fallback_random": True,  # noise comes from torch's own operators, where a check can fix it
    }
    # An index out of bounds raises an exception, and one inside a parallel loop would abort the whole server. Matrix
    # products are library calls, and stay parallel.
    indexes = any(INDEXING.search(str(node.target)) for node in program.graph.nodes if node.op == "call_function")
    return settings | ({"cpp.threads": 1} if indexes else {"cpp.dynamic_threads": True})


def _with_own_strides(tensor: torch.Tensor) -> torch.Tensor:
    """NumPy gives an empty array strides of 0. A package checks them, and Triton passes torch's own."""
    return tensor if tensor.numel() else tensor.new_empty(tensor.shape)


def load_package(path: Path) -> Any:
    """Returns the loader that Triton uses. Python's own wrapper first spends seconds probing the compiler."""
    return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, -1)


class PackageRunner(Runner):
    def __init__(self, path: Path, contract: Contract, device: str) -> None:
        os.environ.update(Aoti.server_environment)
        self._loader = load_package(path)
        self._contract, self._device = contract, device

    def infer(self, inputs: Arrays) -> Arrays:
        tensors = to_tensors(inputs, self._device)
        results = self._loader.run([_with_own_strides(tensors[tensor.name]) for tensor in self._contract.inputs])
        return to_arrays({tensor.name: result for tensor, result in zip(self._contract.outputs, results, strict=True)})
