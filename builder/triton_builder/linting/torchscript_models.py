"""Compares a config with its TorchScript file."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tritonclient.grpc import model_config_pb2 as pb

from triton_builder.core.cases import Arrays
from triton_builder.linting.findings import NotExamined, Problem, Result
from triton_builder.linting.settings import as_backend_sees, as_problem
from triton_builder.linting.tensors import model_dims, optional_inputs
from triton_builder.linting.trials import Trials
from triton_builder.serving.backends.base import data_type_of
from triton_builder.serving.backends.state import with_state_as_tensors
from triton_builder.serving.backends.torchscript import argument_order, is_indexed, mismatches, positions
from triton_builder.serving.hand_written.folder import ModelFolder, data_type
from triton_builder.sources.exported.model import TRAINING_FLAGS

STRINGS = "List[str]"
EXPORT_AGAIN = "Wrap the model so that it does, and export it again."


def results(folder: ModelFolder, file: Path, *, may_run: bool) -> Iterator[Result]:
    config = folder.config
    if not (config.input and config.output):
        problem = "the PyTorch back end cannot fill in a config, and this one lacks inputs or outputs"
        yield Problem("tensor", problem, "List them.")
        return
    try:
        module = _load(file, "cpu")
    except (RuntimeError, ValueError) as error:
        cause = str(error).strip().splitlines()[0][:200]
        if "Unknown builtin op" in str(error) or "Unknown type name" in str(error):
            yield NotExamined(f"its file, which needs an operator that this torch lacks: {cause}")
        else:
            fix = "Copy it again. It must come from torch.jit.save, and not from torch.save."
            yield Problem("file", f"it is cut short, or not TorchScript: {cause}", fix, file=file)
        return
    if not hasattr(module, "forward"):
        yield Problem("file", "it has no method forward, which is what Triton calls", EXPORT_AGAIN, file=file)
        return
    seen = with_state_as_tensors(as_backend_sees(config))
    found = [as_problem("signature", mismatch) for mismatch in mismatches(seen, module)]
    found += [*_inputs(seen, module), *optional_inputs(config), *_outputs(seen, module), *_strings(config)]
    yield from found
    yield from _training_mode(file, module)
    yield from _tied_to_a_gpu(config, file, module)
    if not may_run or found:
        return
    if any(tensor.data_type == pb.TYPE_STRING for tensor in (*config.input, *config.output)):
        yield NotExamined("how it runs, since it has strings")
        return
    trials = Trials(folder.name, config, lambda inputs: _as_arrays(_call(module, seen, inputs, "cpu")))
    yield from trials.results()
    if trials.working_inputs:
        yield from _output_types(config, _call(module, seen, trials.working_inputs, "cpu"))
        yield from _tied_to_the_cpu(config, file, seen, trials.working_inputs)


def _load(file: Path, device: str) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.load(file, map_location=device)


def _call(module: Any, config: dict[str, Any], inputs: Arrays, device: str) -> dict[str, torch.Tensor]:
    tensors = {name: torch.tensor(array, device=device) for name, array in inputs.items()}
    order = argument_order([tensor["name"] for tensor in config["input"]], module)
    with torch.no_grad(), torch.jit.optimized_execution(False):
        result = module(tensors) if order is None else module(*(tensors[name] for name in order))
    returned = result if isinstance(result, tuple) else (result,)
    return {name: returned[place] for name, place in positions([one["name"] for one in config["output"]]).items()}


def _as_arrays(tensors: dict[str, torch.Tensor]) -> Arrays:
    return {
        name: np.asarray((one.float() if one.dtype == torch.bfloat16 else one).detach())
        for name, one in tensors.items()
    }


def _inputs(config: dict[str, Any], module: Any) -> Iterator[Problem]:
    names, arguments = [tensor["name"] for tensor in config["input"]], module.forward.schema.arguments[1:]
    for argument in [argument for argument in arguments if str(argument.type) == "List[Tensor]"]:
        problem = f"the argument '{argument.name}' is a list of tensors, which loads and then fails every request"
        yield Problem("signature", problem, "Take each tensor as an argument of its own.", ("input",))
    parameters = [argument.name for argument in arguments]
    order = argument_order(names, module) if len(names) == len(parameters) else None
    for name, parameter in zip(order or (), parameters, strict=False):
        if name in parameters and name != parameter:
            problem = f"not every input has an argument's name, so '{name}' silently becomes the argument '{parameter}'"
            yield Problem("binding", problem, f"Name them {', '.join(parameters)}.", ("input", name))
            break


def _outputs(config: dict[str, Any], module: Any) -> Iterator[Problem]:
    names, (returned,) = [tensor["name"] for tensor in config["output"]], module.forward.schema.returns
    kinds = (
        [str(kind) for kind in returned.type.elements()]
        if returned.type.kind() == "TupleType"
        else [str(returned.type)]
    )
    if len({is_indexed(name) for name in names}) > 1:
        problem = "only some outputs are named NAME__index, so all silently go by their order in the config"
        yield Problem("binding", problem, "Give every output its index.", ("output",))
    if wrong := [kind for kind in kinds if kind not in ("Tensor", STRINGS, "Optional[Tensor]", "Any")]:
        problem = f"it returns {wrong[0]}, and every request fails unless it returns a tensor or a flat tuple of them"
        yield Problem("signature", problem, EXPORT_AGAIN, ("output",))
        return
    for name, place in positions(names).items():
        if place >= len(kinds) and "Any" not in kinds:
            problem = f"'{name}' is output number {place}, counted from 0, and the model returns {len(kinds)}"
            yield Problem("signature", problem, "Remove it, or correct its index.", ("output", name))


def _strings(config: pb.ModelConfig) -> Iterator[Problem]:
    for tensor in [tensor for tensor in (*config.input, *config.output) if tensor.data_type == pb.TYPE_STRING]:
        dims = model_dims(tensor)
        if len(dims) + bool(config.max_batch_size) > 1:
            problem = f"'{tensor.name}' is a string, which this back end takes only with one axis, the batch included"
            yield Problem("shape", problem, "With batching, write dims: [1] and reshape: {shape: []}.", (tensor.name,))
        elif tensor in config.output and config.HasField("dynamic_batching") and config.max_batch_size > 1:
            problem = f"'{tensor.name}' is a string, so all requests of a batch silently get the first one's"
            yield Problem("mixing", problem, "Remove dynamic_batching.", ("dynamic_batching",))


def _output_types(config: pb.ModelConfig, outputs: dict[str, torch.Tensor]) -> Iterator[Problem]:
    for tensor in config.output:
        if (actual := data_type_of(str(outputs[tensor.name].dtype))) != data_type(tensor):
            problem = f"'{tensor.name}' comes out as {actual}, and the config says {data_type(tensor)}"
            yield Problem("dtype", problem, "Correct its data_type.", ("output", tensor.name))


def _training_mode(file: Path, module: Any) -> Iterator[Problem]:
    """Triton never calls eval(). A trace holds the mode as a constant, and a script as an attribute."""
    is_training = any(getattr(part, "training", False) for part in module.modules())
    graph = module.forward.inlined_graph  # its nodes live only as long as it does
    for operator, flag in TRAINING_FLAGS.items():
        for node in graph.findAllNodes(f"aten::{operator}"):
            mode = node.inputsAt(flag)
            reads_the_attribute = mode.node().kind() == "prim::GetAttr" and is_training
            drops_nothing = "dropout" in operator and node.inputsAt(1).toIValue() == 0
            if (mode.toIValue() is True or reads_the_attribute) and not drops_nothing:
                problem = f"it was saved in training mode, as its {operator} shows, and Triton never calls eval()"
                yield Problem("training", problem, "Call eval() before you trace or script it.", file=file)
                return


def _tied_to_a_gpu(config: pb.ModelConfig, file: Path, module: Any) -> Iterator[Problem]:
    named = set(re.findall(r'Device = prim::Constant\[value="(cuda(?::\d+)?)"\]', str(module.forward.inlined_graph)))
    for group in config.instance_group if named else ():
        elsewhere = [gpu for gpu in group.gpus if not named & {"cuda", f"cuda:{gpu}"}]
        if group.kind == group.KIND_CPU or elsewhere:
            where = f"GPU {elsewhere[0]}" if elsewhere else "the CPU"
            problem = f"its graph names the device {min(named)}, and an instance runs on {where}"
            yield Problem("device", problem, "Script the code that says device=, or trace it there.", file=file)


def _tied_to_the_cpu(config: pb.ModelConfig, file: Path, seen: dict[str, Any], inputs: Arrays) -> Iterator[Problem]:
    """The device `meta` stands in for a GPU. Much fails there for other reasons, so only this one error counts."""
    kinds = {group.kind for group in config.instance_group} or {pb.ModelInstanceGroup.KIND_AUTO}
    if kinds <= {pb.ModelInstanceGroup.KIND_CPU, pb.ModelInstanceGroup.KIND_MODEL}:
        return
    try:
        _call(_load(file, "meta"), seen, inputs, "meta")
    except (RuntimeError, NotImplementedError, torch.jit.Error) as error:
        if re.search("not on the expected device|to be on the same device", str(error)):
            problem = "its trace has frozen the device cpu, so it fails on the GPU that its config may put it on"
            fix = "Trace it on a GPU, script the code that says device=, or set kind: KIND_CPU."
            yield Problem("device", problem, fix, file=file)
