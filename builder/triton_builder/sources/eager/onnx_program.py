"""Runs an ONNX file as a source. ONNX Runtime's answers from the unchanged file take the place of PyTorch's."""

import copy
import inspect
import keyword
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

from triton_builder.core.errors import InputError
from triton_builder.sources.checkpoints.onnx_file import load_graph
from triton_builder.sources.eager.noise import TABLE_LENGTH
from triton_builder.sources.eager.onnx_noise import TABLES, draws_noise, fix_noise
from triton_builder.system.storage.located import Located


class OnnxProgram(torch.nn.Module):
    """Wraps an ONNX file as a module. The graph's tensor names become identifiers: `input.1` is `input_1`."""

    def __init__(self, located: Located) -> None:
        super().__init__()
        self.file = located.path
        self.outline = load_graph(self.file)
        self._find_external_data(located)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        self._samples = draws_noise(self.outline)
        source = self._with_noise_as_inputs(options) if self._samples else self.file
        self._session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        graph = self.outline.graph
        needed = {value.name for value in self._session.get_inputs()}
        values = _by_identifier([*(value for value in graph.input if value.name in needed), *graph.output])
        self.inputs = dict(list(values.items())[: len(needed)])
        self.outputs = dict(list(values.items())[len(needed) :])
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in self.inputs]
        signature = inspect.Signature(parameters)

        def forward(*given: torch.Tensor, **named: torch.Tensor) -> dict[str, torch.Tensor]:
            return self._run(signature.bind(*given, **named).arguments)

        forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward = forward

    def _run(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        feed = {
            value.name: tensors[name].cpu().numpy().astype(self.dtype_for(value, tensors[name]))
            for name, value in self.inputs.items()
        }
        if self._samples:  # drawn by torch, so that it is fixed as a module's noise is
            noise = {"normal": torch.randn(1, TABLE_LENGTH), "uniform": torch.rand(1, TABLE_LENGTH)}
            feed |= {name: noise[kind][0].numpy() for kind, name in TABLES.items()}
        results = self._session.run([value.name for value in self.outputs.values()], feed)
        return {name: torch.from_numpy(np.asarray(array)) for name, array in zip(self.outputs, results, strict=True)}

    def _with_noise_as_inputs(self, options: onnxruntime.SessionOptions) -> bytes:
        fix_noise(model := copy.deepcopy(self.outline))
        model.graph.input.extend(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [TABLE_LENGTH]) for name in TABLES.values()
        )
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(self.file.parent))
        return bytes(model.SerializeToString())

    @staticmethod
    def dtype_for(value: onnx.ValueInfoProto, tensor: torch.Tensor) -> np.dtype[np.generic]:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        if (dtype.kind == "f") != tensor.is_floating_point():
            raise InputError(f"the graph takes '{value.name}' as {dtype}, not as {tensor.dtype}")
        return dtype

    def _find_external_data(self, located: Located) -> None:
        tensors = [tensor for tensor in self.outline.graph.initializer if tensor.data_location == tensor.EXTERNAL]
        names = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
        files = {name: located.files.get(name, self.file.parent / name) for name in names}
        for name, file in files.items():
            if Path(name).is_absolute() or ".." in Path(name).parts or not file.is_file():
                fix = f"Copy the whole folder. From a URL, only data named like {located.main}.data is downloaded."
                raise InputError(f"its external data, {name}, is not beside it", fix)
            file.open("rb").close()  # tells the cache's watcher, which cannot see ONNX Runtime read it
        if any(file.is_symlink() or file != self.file.parent / name for name, file in files.items()):
            # ONNX refuses external data behind a link, which is how downloads are kept.
            self._copy = tempfile.TemporaryDirectory()
            whole = located.model_copy(update={"files": located.files | files})
            self.file = whole.gather(Path(self._copy.name), copy=True) / located.main


def _by_identifier(values: Iterable[onnx.ValueInfoProto]) -> dict[str, onnx.ValueInfoProto]:
    named = {}
    for value in values:
        if not value.type.HasField("tensor_type") or value.type.tensor_type.elem_type == onnx.TensorProto.STRING:
            raise InputError(f"'{value.name}' is not a tensor of numbers")
        name = identifier(value.name)
        while name in named or keyword.iskeyword(name):
            name += "_"
        named[name] = value
    return named


def identifier(name: str) -> str:
    text = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:100]
    return text if text[:1].isalpha() else f"tensor_{text}"
