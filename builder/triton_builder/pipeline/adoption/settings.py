"""Turns a config's settings into a spec's keys. What has no key of its own goes under `config`."""

from pathlib import Path
from typing import Any

from google.protobuf import json_format
from tritonclient.grpc import model_config_pb2 as pb

from triton_builder.core.errors import InputError
from triton_builder.serving.hand_written.folder import PYTHON, ModelFolder
from triton_builder.sources.base import relative_to_spec
from triton_builder.spec.passthrough import DERIVED

KINDS = {pb.ModelInstanceGroup.KIND_CPU: "cpu", pb.ModelInstanceGroup.KIND_GPU: "gpu"}


def settings_of(folder: ModelFolder, spec_folder: Path) -> dict[str, Any]:
    config, rest = folder.config, passed_on(folder.config)
    keys: dict[str, Any] = {}
    if not config.max_batch_size:
        keys["batching"] = False
        rest.pop("dynamic_batching", None)
    elif config.HasField("dynamic_batching"):
        keys["batching"] = _dynamic_batching(config, rest)
    elif not config.sequence_batching.HasField("oldest"):
        keys["batching"] = {"dynamic": False}
    if instances := _instances(config):
        keys["instances"] = instances
    if config.sequence_batching.state:
        keys |= _state(config)
        del rest["sequence_batching"]
    if rest.pop("model_transaction_policy", {}).get("decoupled") and folder.platform == PYTHON:
        keys["decoupled"] = True
    files = {output.name: folder.path / output.label_filename for output in config.output if output.label_filename}
    if files:
        keys["labels"] = {name: relative_to_spec(spec_folder, str(file)) for name, file in files.items()}
    return keys | ({"config": rest} if rest else {})


def passed_on(config: pb.ModelConfig) -> dict[str, Any]:
    """A rebuilt model has one version, so it needs no policy."""
    fields = json_format.MessageToDict(config, preserving_proto_field_name=True)
    return {name: value for name, value in fields.items() if name not in (*DERIVED, "version_policy")}


def _dynamic_batching(config: pb.ModelConfig, rest: dict[str, Any]) -> dict[str, Any]:
    """It takes what it uses out of `rest`."""
    batcher = config.dynamic_batching
    keys: dict[str, Any] = {"max_queue_delay_us": batcher.max_queue_delay_microseconds}
    if batcher.preferred_batch_size:
        keys["preferred_sizes"] = list(batcher.preferred_batch_size)
    if any(tensor.allow_ragged_batch for tensor in config.input):
        keys["ragged"] = True
    used = ("max_queue_delay_microseconds", "preferred_batch_size")
    if others := {name: value for name, value in rest.pop("dynamic_batching").items() if name not in used}:
        rest["dynamic_batching"] = others
    return keys


def _instances(config: pb.ModelConfig) -> dict[str, Any]:
    groups = config.instance_group
    if not groups:
        return {}
    if len({(group.kind, tuple(group.gpus)) for group in groups}) > 1 and not _one_for_each_gpu(config):
        raise InputError("it has instance groups of several kinds or sizes, and a spec has one")
    gpus = sorted({gpu for group in groups for gpu in group.gpus})
    count = max(groups[0].count, 1) if _one_for_each_gpu(config) else sum(max(group.count, 1) for group in groups)
    return {"count": count, "kind": KINDS.get(groups[0].kind, "auto")} | ({"gpus": gpus} if gpus else {})


def _one_for_each_gpu(config: pb.ModelConfig) -> bool:
    groups = config.instance_group
    gpus = [gpu for group in groups for gpu in group.gpus]
    are_alike = len({(group.kind, max(group.count, 1)) for group in groups}) == 1
    return are_alike and all(group.gpus for group in groups) and len(gpus) == len(set(gpus))


def _state(config: pb.ModelConfig) -> dict[str, Any]:
    batcher = config.sequence_batching
    for state in [state for state in batcher.state if not all(initial.zero_data for initial in state.initial_state)]:
        raise InputError(f"its state '{state.input_name}' starts from a file, which a spec cannot name")
    sequences = {"idle_timeout": (batcher.max_sequence_idle_microseconds or 1e6) / 1e6}
    sequences |= {"max_live": batcher.oldest.max_candidate_sequences} if batcher.oldest.max_candidate_sequences else {}
    return {"state": {state.input_name: state.output_name for state in batcher.state}, "sequences": sequences}
