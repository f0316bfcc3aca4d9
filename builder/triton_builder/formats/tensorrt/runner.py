"""Runs a TensorRT plan on the GPU, with torch tensors as its buffers."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from triton_builder.core.cases import Arrays
from triton_builder.core.contract import Contract, Profile
from triton_builder.core.errors import CheckError
from triton_builder.core.runner import Runner
from triton_builder.formats.tensorrt.builder import logger_of
from triton_builder.sources.eager.tensors import to_arrays, to_tensors

TYPE_NAMES = {
    "BOOL": "bool",
    "UINT8": "uint8",
    "INT8": "int8",
    "INT32": "int32",
    "INT64": "int64",
    "HALF": "float16",
    "FLOAT": "float32",
}


def load_plan(trt: Any, path: Path, contract: Contract, profiles: Sequence[Profile]) -> list[Runner]:
    """One runner per profile: Triton may give a request to any profile that fits it."""
    runtime = trt.Runtime(logger_of(trt))
    runtime.engine_host_code_allowed = True  # a version-compatible plan holds its own runtime; we just built this one
    engine = runtime.deserialize_cuda_engine(path.read_bytes())
    if engine is None:
        raise CheckError(f"TensorRT cannot load the plan that it built: {logger_of(trt).reason()}")
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    actual = {name: TYPE_NAMES.get(engine.get_tensor_dtype(name).name) for name in names}
    if actual != (declared := {tensor.name: tensor.dtype for tensor in contract.tensors}):
        raise CheckError(f"the plan's tensors are {actual}, not {declared}")
    return [PlanRunner(trt, runtime, engine, contract, index, shapes) for index, shapes in enumerate(profiles)]


class PlanRunner(Runner):
    def __init__(self, trt: Any, runtime: Any, engine: Any, contract: Contract, profile: int, shapes: Profile) -> None:
        self._trt = trt
        self._runtime = runtime  # must outlive the engine
        self._engine = engine
        self._contract = contract
        self._shapes = shapes
        self.profile = profile

    def accepts(self, inputs: Arrays) -> bool:
        return all(
            least <= size <= most
            for name, (smallest, _, largest) in self._shapes.items()
            for least, size, most in zip(smallest, inputs[name].shape, largest, strict=True)
        )

    def infer(self, inputs: Arrays) -> Arrays:
        logger_of(self._trt).reset()
        tensors, stream = to_tensors(inputs, "cuda"), torch.cuda.Stream()
        spare = torch.empty(1, device="cuda")  # an address for empty inputs
        # A context holds a profile's whole working memory, so only one exists at a time.
        context = self._engine.create_execution_context()
        self._require(context is not None, "create a context")
        self._require(context.set_optimization_profile_async(self.profile, stream.cuda_stream), "select the profile")
        for name, tensor in tensors.items():
            self._require(context.set_input_shape(name, tuple(tensor.shape)), f"set the shape of '{name}'")
            self._require(context.set_tensor_address(name, tensor.data_ptr() or spare.data_ptr()), f"bind '{name}'")
        buffers = {
            tensor.name: self._bind_output(context, tensor.name, tensor.dtype) for tensor in self._contract.outputs
        }
        torch.cuda.synchronize()  # the inputs were copied on another stream
        self._require(context.execute_async_v3(stream.cuda_stream), "run the plan")
        stream.synchronize()
        return to_arrays(
            {name: buffer if isinstance(buffer, torch.Tensor) else buffer.tensor() for name, buffer in buffers.items()}
        )

    def _bind_output(self, context: Any, name: str, dtype: str) -> Any:
        shape = tuple(context.get_tensor_shape(name))
        if -1 in shape:
            allocator = _late_buffer(self._trt, getattr(torch, dtype))
            self._require(context.set_output_allocator(name, allocator), f"bind '{name}'")
            return allocator
        # An empty tensor has no address, and TensorRT wants one.
        memory = torch.empty(max(math.prod(shape), 1), dtype=getattr(torch, dtype), device="cuda")
        self._require(context.set_tensor_address(name, memory.data_ptr()), f"bind '{name}'")
        return memory[: math.prod(shape)].view(shape)

    def _require(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise CheckError(f"TensorRT could not {action}: {logger_of(self._trt).reason()}")


def _late_buffer(trt: Any, dtype: torch.dtype) -> Any:
    """Returns an allocator for an output whose shape depends on the data, and is known only at run time."""

    class LateBuffer(trt.IOutputAllocator):
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self._memory = torch.empty(0, dtype=dtype, device="cuda")
            self._shape: tuple[int, ...] = (0,)

        def reallocate_output(self, name: str, memory: Any, size: int, alignment: int) -> int:
            self._memory = torch.empty(size // dtype.itemsize + 1, dtype=dtype, device="cuda")
            return self._memory.data_ptr()

        def reallocate_output_async(self, name: str, memory: Any, size: int, alignment: int, stream: Any) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            self._shape = tuple(shape)

        def tensor(self) -> torch.Tensor:
            return self._memory[: math.prod(self._shape)].view(self._shape)

    return LateBuffer()
