"""Runs an ONNX graph, with real half-precision rounding where a CPU would skip it."""

from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from triton_builder.core.cases import Arrays
from triton_builder.core.contract import Contract, Precision
from triton_builder.core.errors import CheckError, MachineError
from triton_builder.core.gpu import Gpu
from triton_builder.core.runner import Runner
from triton_builder.formats.onnx.half_precision import round_after_every_node
from triton_builder.sources.eager.device import release_gpu_memory
from triton_builder.system.processes import trim_heap

CPU = ["CPUExecutionProvider"]
LARGE_INPUT = 2**24  # elements


def choose_providers(precision: Precision, gpu: Gpu | None) -> list[Any]:
    if gpu and precision != "int8" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        return [("CUDAExecutionProvider", {"use_tf32": 0}), *CPU]
    if precision == "bf16":
        raise MachineError(
            "ONNX Runtime cannot run bf16 on a CPU, so this model cannot be checked here",
            "Build on a GPU, or choose fp16, fp32 or format: torchscript.",
        )
    return CPU


class OnnxRunner(Runner):
    def __init__(
        self,
        path: Path,
        contract: Contract,
        precision: Precision,
        gpu: Gpu | None,
        *,
        as_written: bool = False,
        stands_for_gpu: bool = True,
    ) -> None:
        """`as_written` keeps Q/DQ nodes from being fused into a CPU's own integer kernels, which round otherwise.

        With `stands_for_gpu`, a run on the CPU rounds fp16 as a GPU would.
        """
        self._outputs = [tensor.name for tensor in contract.outputs]
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, the cores are PyTorch's
        options.enable_mem_pattern = False  # it plans a block for each size, and no size comes twice
        # The arena saves time, and rounds each block up, which for large tensors costs gigabytes.
        options.enable_cpu_mem_arena = max(map(contract.most_elements, contract.inputs)) < LARGE_INPUT
        if precision == "fp16":  # the same level as in its config.pbtxt
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        if as_written:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        release_gpu_memory()
        self._session = onnxruntime.InferenceSession(path, options, providers=choose_providers(precision, gpu))
        self._inferred = {output.name: output.shape for output in self._session.get_outputs()}
        self._contract = contract
        self.keeps_to_cpu = self._session.get_providers() == CPU  # also if CUDA's libraries did not load
        if precision == "fp16" and self.keeps_to_cpu and stands_for_gpu:
            del self._session
            model = onnx.load(path, load_external_data=False)
            rounding = round_after_every_node(model).SerializeToString()
            # The optimizer would remove the roundings.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
            self._session = onnxruntime.InferenceSession(rounding, options, providers=CPU)
        trim_heap()

    def infer(self, inputs: Arrays) -> Arrays:
        return dict(zip(self._outputs, self._session.run(self._outputs, inputs), strict=True))

    def require_servable(self) -> None:
        """Checks the output shapes that ONNX Runtime infers, since Triton uses those and not the declared ones."""
        for tensor in self._contract.outputs:
            inferred = self._inferred[tensor.name]
            if inferred and _fixed(inferred) != _fixed(list(tensor.served_shape)):
                raise CheckError(
                    f"ONNX Runtime infers {inferred} for output '{tensor.name}', so Triton would refuse its config, "
                    f"{list(tensor.served_shape)}"
                )


def _fixed(shape: list[Any]) -> list[int]:
    return [axis if isinstance(axis, int) else -1 for axis in shape]


def graph_file(folder: Path) -> Path:
    """Returns the graph's path. With external data, Triton requires `model.onnx` to be a folder."""
    path = folder / "model.onnx"
    return path / "model.onnx" if path.is_dir() else path
