"""Exports samples by each route that runs on a CPU, and returns a function that runs the export."""

import io
import itertools
import tempfile
from contextlib import nullcontext
from pathlib import Path

import onnxruntime
import torch

from triton_builder.formats.rewrites import OnnxRewrites, inlined_autograd_functions


class Together(torch.nn.Module):
    """Several samples in one graph."""

    def __init__(self, samples, rewrites):
        super().__init__()
        self.samples, self.rewrites = samples, rewrites
        self.example = tuple(tensor.clone() for sample in samples for tensor in sample.tensors)
        self.names = [f"x{index}" for index in range(len(self.example))]
        self.eval()

    def forward(self, *tensors):
        given = iter(tensors)
        with self.rewrites():
            results = [sample(*itertools.islice(given, len(sample.tensors))) for sample in self.samples]
        return tuple(tensor.clone() for tensor in itertools.chain(*results))


def torchscript(samples):
    module = Together(samples, inlined_autograd_functions)
    loaded = torch.jit.load(io.BytesIO(torch.jit.trace(module, module.example, check_trace=False).save_to_buffer()))
    return lambda tensors: loaded(*(tensor.clone() for tensor in tensors))


def onnx_trace(samples):
    module, graph = Together(samples, OnnxRewrites), io.BytesIO()
    torch.onnx.export(module, module.example, graph, dynamo=False, opset_version=18, input_names=module.names)
    return _onnx_runner(graph.getvalue(), module.names)


def onnx_dynamo(samples):
    module = Together(samples, OnnxRewrites)
    program = torch.export.export(module, module.example, strict=False)  # else a failure is tried twice
    program = torch.onnx.export(program, verbose=False, opset_version=18, input_names=module.names)
    return _onnx_runner(program.model_proto.SerializeToString(), module.names)


def aoti(samples):
    from triton_builder.formats.aoti.export import _any_convolution, compile_package, load_package

    module = Together(samples, nullcontext)
    with tempfile.TemporaryDirectory() as folder, _any_convolution():
        program, path = torch.export.export(module, module.example, strict=False), Path(folder, "model.pt2")
        compile_package(program, path)
        loader = load_package(path)
    return lambda tensors: loader.run([tensor.clone() for tensor in tensors])


def is_captured(sample):
    """Whether torch.export takes it. That is far quicker to learn than a failure of the compiler."""
    module = Together([sample], nullcontext)
    try:
        torch.export.export(module, module.example, strict=False)
    except Exception:
        return False
    return True


def _onnx_runner(graph, names):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(graph, options)
    used = {value.name for value in session.get_inputs()}

    def run(tensors):
        feed = {name: tensor.numpy() for name, tensor in zip(names, tensors, strict=True) if name in used}
        return [torch.from_numpy(array) for array in session.run(None, feed)]

    return run
