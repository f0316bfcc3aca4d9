"""The formats. Each lists its routes: ways to write an artifact, reload it and have it checked, best first."""

import importlib

from triton_builder.formats.base import Job, Route

# Imported on use: a TorchScript model has no need of ONNX, nor should its cache entry depend on it.
FORMATS = {
    "torchscript": "triton_builder.formats.torchscript.export",
    "onnx": "triton_builder.formats.onnx.export",
    "tensorrt": "triton_builder.formats.tensorrt.plan",
}


def routes_for(job: Job) -> dict[str, Route]:
    routes: dict[str, Route] = importlib.import_module(FORMATS[job.model.format]).routes(job)
    return routes
