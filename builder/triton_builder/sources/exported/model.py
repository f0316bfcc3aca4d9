"""Loads a TorchScript or ONNX file as a module."""

from typing import Any

import torch

from triton_builder.core.errors import InputError, at
from triton_builder.sources.checkpoints.formats import is_program, open_checkpoint
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.system.storage.located import Located

TRAINING_FLAGS = {"batch_norm": 5, "dropout": 2, "feature_dropout": 2}  # the argument of each operator


def load_program(located: Located, device: str = "cpu") -> torch.nn.Module:
    with at(located.origin), reported_as(InputError, "it could not be loaded"):
        if located.main.endswith(".nemo"):
            raise InputError("it is a NeMo model", "Name it with the key 'nemo'.")
        if not is_program(located):
            open_checkpoint(located)  # a damaged file is reported as damaged
            raise InputError(
                "it holds weights only, not a TorchScript or ONNX model",
                "Name the model's code too: 'factory' in a spec, or init FILE.py:NAME --checkpoint PATH.",
            )
        if located.is_onnx:
            from triton_builder.sources.eager.onnx_program import OnnxProgram  # other sources have no need of ONNX

            return OnnxProgram(located)
        # Straight onto the device: moving it later would leave the constants of its graph behind.
        module: torch.nn.Module = torch.jit.load(located.path, map_location=device)
        _refuse_training_mode(module)
        return module


def _refuse_training_mode(module: Any) -> None:
    """Refuses a module traced in training mode. The trace holds the mode as a constant that eval() cannot change."""
    for method in module._c._method_names():
        graph = module._c._get_method(method).inlined_graph
        for operator, flag in TRAINING_FLAGS.items():
            if any(node.inputsAt(flag).toIValue() is True for node in graph.findAllNodes(f"aten::{operator}")):
                raise InputError(f"it was traced in training mode, as its {operator} shows", "Trace it after eval().")
