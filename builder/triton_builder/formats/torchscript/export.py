"""Traces or scripts a module into a TorchScript file, and runs that file."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from triton_builder.core.cases import Arrays
from triton_builder.core.contract import Contract, Tensor
from triton_builder.core.errors import InputError
from triton_builder.core.evidence import Artifact
from triton_builder.core.runner import Runner
from triton_builder.formats.base import TRACING, Route
from triton_builder.formats.guard_tracing import Guarding
from triton_builder.formats.request import ExportRequest
from triton_builder.formats.rewrites import inlined_autograd_functions
from triton_builder.formats.torchscript.bounds import enforce_bounds
from triton_builder.sources.eager.device import cudnn_tf32
from triton_builder.sources.eager.tensors import to_arrays, to_tensors
from triton_builder.sources.eager.traced_sizes import SizesFollowOperands, to_device_of

# Unlike a traced aten::_convolution, these have no TF32 argument, and libtorch allows TF32 in cuDNN by default.
FOLLOWS_CUDNN_SETTING = re.compile(
    r"aten::(conv(\dd|_transpose\dd|olution)|_convolution_mode|lstm|gru|rnn_(tanh|relu))\("
)


def routes(request: ExportRequest) -> dict[str, Route]:
    _refuse_misleading_indices(request.contract.inputs)
    _refuse_misleading_indices(request.contract.outputs)
    return {"trace": Route(_trace, TRACING, can_guard=True)} | (
        {"script": Route(_script)} if request.can_script else {}
    )


def _trace(request: ExportRequest, folder: Path) -> Artifact:
    @contextmanager
    def rewrites() -> Iterator[None]:
        with Guarding(request.guards, lambda *args: torch.jit.script(_require)(*args)), inlined_autograd_functions():
            yield

    module = request.module(rewrites)
    movable_sizes = SizesFollowOperands(torch.jit.script(to_device_of))  # scripted, to hold on any device
    recorded_tf32 = cudnn_tf32(allowed=request.model.tf32)  # traced convolutions record this
    with request.exporting(), _KeepExplicitCpu(), movable_sizes, recorded_tf32:
        traced = torch.jit.trace(module, request.example_tensors(), check_trace=False)
    torch._C._jit_pass_inline(traced.graph)
    for part in traced.modules():
        for method in part._c._method_names():
            _follow_input_device(part._c._get_method(method).graph, request.target.device)
    with _without_unused_weights(traced):
        return _save(request, traced, folder)


def _script(request: ExportRequest, folder: Path) -> Artifact:
    """Scripts the user's module, which keeps its control flow, and traces only the wrapper around it."""
    with request.exporting():
        traced = torch.jit.trace(request.scripted(), request.example_tensors(), check_trace=False)
    return _save(request, traced, folder)


def _save(request: ExportRequest, traced: Any, folder: Path) -> Artifact:
    enforce_bounds(traced, request.contract)
    for value, tensor in zip(list(traced.graph.inputs())[1:], request.contract.inputs, strict=True):
        value.setDebugName(tensor.name)
    with request.exporting():
        _save_without_paths(traced, folder / "model.pt", request.target.scratch)
    has_fp32 = request.model.precision == "fp32" or bool(request.model.kept)
    follows_server = has_fp32 and not request.model.tf32 and FOLLOWS_CUDNN_SETTING.search(str(traced.inlined_graph))
    return Artifact(platform="pytorch_libtorch", tf32="server" if follows_server else None)


def _save_without_paths(traced: Any, path: Path, scratch: Path) -> None:
    """Saves the module without its debug records, whose stack traces hold the build machine's paths."""
    torch.jit.save(traced, whole := scratch / "with-paths.pt")
    with whole.open("rb") as source, path.open("wb") as target:
        reader, writer = torch._C.PyTorchFileReader(source), torch._C.PyTorchFileWriter(target)
        for name in reader.get_all_records():
            if not name.endswith((".debug_pkl", "serialization_id")):
                content = reader.get_record(name)
                writer.write_record(name, content, len(content))
        writer.write_end_of_file()
    whole.unlink()


class _KeepExplicitCpu(TorchFunctionMode):
    """Scripts `.cpu()` calls, since a trace on a CPU cannot tell `lengths.cpu()` from `.to(x.device)`."""

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        return torch.jit.script(_to_cpu)(args[0]) if func is torch.Tensor.cpu else func(*args, **kwargs or {})


def _to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu()


def _require(holds: torch.Tensor, message: str) -> torch.Tensor:
    if not bool(holds):
        raise ValueError(message)
    return holds


def _follow_input_device(graph: Any, traced_on: str) -> None:
    """Replaces traced device constants with the first input's device, since loading elsewhere does not remap them."""
    literals = [
        node
        for node in graph.findAllNodes("prim::Constant")
        if node.output().type().kind() == "DeviceObjType" and node.output().toIValue().type == traced_on
    ]
    tensors = [value for value in graph.inputs() if value.type().kind() == "TensorType"]
    if literals and tensors:
        device = graph.create("prim::device", tensors[:1])
        device.output().setType(torch._C.DeviceObjType.get())
        graph.prependNode(device)
        for literal in literals:
            literal.output().replaceAllUsesWith(device.output())
            literal.destroy()


@contextmanager
def _without_unused_weights(traced: Any) -> Iterator[None]:
    """Empties unused weights in the block. Otherwise a traced `decode` method's file would hold the encoder too."""

    def fetch(value: Any) -> Any:
        node = value.node()
        return fetch(node.input()).getattr(node.s("name")) if node.kind() == "prim::GetAttr" else traced._c

    fetched = [fetch(node.output()) for node in traced.graph.findAllNodes("prim::GetAttr")]
    used = {tensor.data_ptr() for tensor in fetched if isinstance(tensor, torch.Tensor)}
    # They are put back, since the trace shares its scripted parts with the source, which other models still need.
    with ExitStack() as restore:
        for module in traced.modules():
            for name, tensor in [
                *module.named_parameters(recurse=False, remove_duplicate=False),
                *module.named_buffers(recurse=False, remove_duplicate=False),
            ]:
                if tensor.data_ptr() not in used:
                    module._c.setattr(name, tensor.new_empty(0))
                    restore.callback(module._c.setattr, name, tensor)
        yield


def _refuse_misleading_indices(tensors: tuple[Tensor, ...]) -> None:
    for position, tensor in enumerate(tensors):
        _, separator, index = tensor.name.partition("__")
        if separator and (index.isdigit() or not index) and index != str(position):
            raise InputError(
                f"Triton would take the end of '{tensor.name}' for its index, but that is {position}",
                "Rename the tensor, or put it in that place.",
            )


class TorchScriptRunner(Runner):
    def __init__(self, path: Path, contract: Contract, device: str, *, fuses: bool = True) -> None:
        self._module = torch.jit.load(path, map_location=device)
        self._contract = contract
        self._device = device
        self._fuses = fuses
        self.keeps_to_cpu = device == "cpu"

    def infer(self, inputs: Arrays) -> Arrays:
        tensors = to_tensors(inputs, self._device)
        with torch.inference_mode(), torch.jit.optimized_execution(self._fuses):
            results = self._module(*(tensors[tensor.name] for tensor in self._contract.inputs))
        results = results if isinstance(results, tuple) else (results,)
        return to_arrays({tensor.name: result for tensor, result in zip(self._contract.outputs, results, strict=True)})
