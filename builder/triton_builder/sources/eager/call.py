"""Wraps a model of the spec as a function from named tensors to named tensors, and as a module ready for export."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Self

import torch

from triton_builder.core.contract import Contract
from triton_builder.core.errors import InputError, suggest
from triton_builder.sources.eager.binding import bind
from triton_builder.sources.eager.device import plain_masked_attention
from triton_builder.sources.eager.fast_path import unfused_transformers
from triton_builder.sources.eager.modules import attribute
from triton_builder.sources.eager.noise import FixedNoise
from triton_builder.sources.eager.outputs import name_outputs
from triton_builder.sources.eager.precision import COMPUTE_TYPE, Islands, MatchedOperands, cast, narrowed
from triton_builder.sources.eager.state import for_module, from_module
from triton_builder.sources.eager.traced_sizes import SizesFollowOperands
from triton_builder.spec.schema import Model
from triton_builder.spec.state import Carried

Rewrites = Callable[[], AbstractContextManager[object]]


class Call:
    """Calls a model on named tensors in their served layout: batch first, whatever `batch_axis` the module uses."""

    def __init__(self, module: torch.nn.Module, model: Model, state: Sequence[Carried] = ()) -> None:
        self.module = module
        self.state = state
        self.binding = bind(attribute(module, model.method), model)
        self._model = model
        self._dtype = torch.float32
        self._islands: Islands | None = None
        self.noise_seed: int | None = None  # set if the model samples, to give it the same noise in every run

    def __call__(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Runs the model in the form that is exported."""
        with unfused_transformers(), SizesFollowOperands() if torch.jit.is_tracing() else nullcontext():
            return self.unchanged(inputs)

    def unchanged(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Runs the model as the user's own inference does, but for a GPU's masked attention."""
        axes = self._model.batch_axis
        moved = {name: _move(tensor, 0, axes.get(name, 0)) for name, tensor in for_module(inputs, self.state).items()}
        positional, keywords = self.binding.arguments(cast(moved, self._dtype))
        # Calling the module itself runs its hooks too.
        function = self.module if self._model.method == "forward" else getattr(self.module, self._model.method)
        with (
            nullcontext() if self._dtype == torch.float32 else MatchedOperands(self._dtype, self._islands),
            nullcontext() if self.noise_seed is None else FixedNoise(self.noise_seed),
            plain_masked_attention() if self._is_gpu_reference_of_graph(inputs) else nullcontext(),
        ):
            outputs = name_outputs(function(*positional, **keywords), self._model.selected_outputs)
        for name in axes.keys() - inputs.keys() - outputs.keys():
            raise InputError(f"batch_axis: there is no tensor '{name}'; {suggest(name, [*inputs, *outputs])}")
        return from_module({name: _move(one, axes.get(name, 0), 0) for name, one in outputs.items()}, self.state)

    def _is_gpu_reference_of_graph(self, inputs: Mapping[str, torch.Tensor]) -> bool:
        """Whether this run is on a GPU, and an ONNX graph or a plan is compared with it."""
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            return False
        return self._model.format in ("onnx", "tensorrt") and any(tensor.is_cuda for tensor in inputs.values())

    def in_precision(self, model: Model, *, hooks: bool = True, wide_results: bool = False) -> Self:
        """Returns a copy that computes in this model's precision."""
        twin = copy.copy(self)
        twin._dtype, twin._islands = COMPUTE_TYPE[model.precision], Islands() if wide_results else None
        if twin._dtype != torch.float32:
            twin.module = narrowed(self.module, twin._dtype, model.kept, twin._islands, hooks=hooks)
        return twin

    def scripted(self, model: Model) -> Self:
        """Returns a copy compiled by TorchScript, which keeps the branches and loops that a trace would freeze."""
        twin, method = self.in_precision(model, hooks=False), self._model.method  # hooks do not compile
        if not isinstance(twin.module, torch.jit.ScriptModule):
            compiler, root = torch.jit._recursive, twin.module

            def methods(module: torch.nn.Module) -> object:
                if module is root and method != "forward":
                    return [compiler.make_stub_from_method(module, method)]
                return compiler.infer_methods_to_compile(module)

            twin.module = compiler.create_script_module(root, methods, share_types=False)
        return twin


class Boundary(torch.nn.Module):
    """The module that is exported.

    It takes and returns the contract's tensors and dtypes in order, at any precision.
    """

    def __init__(self, call: Call, contract: Contract, rewrites: Rewrites = nullcontext) -> None:
        super().__init__()
        self._rewrites = rewrites
        self._call = copy.copy(call)
        self._call.noise_seed = None  # the artifact draws its own
        self._contract = contract
        self.model = call.module
        self.training = False

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        inputs = {
            declared.name: tensor if declared.shape else tensor.reshape(())
            for declared, tensor in zip(self._contract.inputs, tensors, strict=True)
        }
        with self._rewrites():
            outputs = self._call(inputs)
        served = []
        for declared in self._contract.outputs:
            tensor, dtype = outputs[declared.name], getattr(torch, declared.dtype)
            tensor = tensor if tensor.dtype == dtype else tensor.to(dtype)
            served.append(tensor if declared.shape else tensor.reshape(1))
        return tuple(served) if len(served) > 1 else served[0]


def has_compiled_parts(module: torch.nn.Module) -> bool:
    """Whether it has TorchScript sub-modules, which trace only as children of the module given to torch.jit.trace."""
    return any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())


def _move(tensor: torch.Tensor, source: int, destination: int) -> torch.Tensor:
    if source == destination:
        return tensor
    if max(source, destination) >= tensor.dim():
        raise InputError(f"batch_axis: a tensor of rank {tensor.dim()} has no axis {max(source, destination)}")
    order = [axis for axis in range(tensor.dim()) if axis != source]
    order.insert(destination, source)
    return tensor.permute(order).contiguous()  # cuDNN's recurrent kernels need contiguous tensors
