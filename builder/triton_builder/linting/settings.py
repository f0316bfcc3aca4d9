"""The rules for a config's schedulers, instances and warm-up."""

from collections.abc import Iterator
from typing import Any

from google.protobuf import json_format
from tritonclient.grpc import model_config_pb2 as pb

from triton_builder.linting.findings import Problem
from triton_builder.linting.tensors import fit
from triton_builder.serving.backends.mismatch import Mismatch
from triton_builder.serving.backends.state import unsound_state
from triton_builder.serving.hand_written.folder import ModelFolder, data_type


def as_backend_sees(config: pb.ModelConfig) -> dict[str, Any]:
    return dict(
        json_format.MessageToDict(config, preserving_proto_field_name=True, always_print_fields_with_no_presence=True)
    )


def as_problem(code: str, mismatch: Mismatch) -> Problem:
    return Problem(code, mismatch.problem, mismatch.fix, mismatch.near)


def problems(folder: ModelFolder) -> Iterator[Problem]:
    config = folder.config
    yield from _batching(config)
    yield from _instances(config)
    yield from _warmup(config)
    yield from (as_problem("state", mismatch) for mismatch in unsound_state(as_backend_sees(config)))


def _batching(config: pb.ModelConfig) -> Iterator[Problem]:
    batcher, sequences = config.dynamic_batching, config.sequence_batching
    for size in (*batcher.preferred_batch_size, *sequences.oldest.preferred_batch_size):
        if not 1 <= size <= config.max_batch_size and config.input:  # without inputs, Triton completes the config
            problem = f"a preferred batch size is {size}, and max_batch_size is {config.max_batch_size}"
            yield Problem("batch", problem, "Keep it from 1 to max_batch_size.", ("preferred_batch_size",))
    levels = range(1, batcher.priority_levels + 1)
    if levels and any(
        level not in levels for level in (batcher.default_priority_level, *batcher.priority_queue_policy)
    ):
        problem = f"default_priority_level and each queue's level must be from 1 to {len(levels)}"
        yield Problem("batch", problem, "Set default_priority_level.", ("priority_levels",))
    if batcher.preserve_ordering and len(levels) > 1:
        yield Problem("batch", "preserve_ordering allows only one priority level", "Drop one.", ("preserve_ordering",))
    if config.response_cache.enable and (
        config.HasField("sequence_batching") or config.model_transaction_policy.decoupled
    ):
        problem = "the response cache does not go with sequences or a decoupled model"
        yield Problem("cache", problem, "Remove response_cache.", ("response_cache",))


def _instances(config: pb.ModelConfig) -> Iterator[Problem]:
    for group in config.instance_group:
        if group.gpus and group.kind in (group.KIND_CPU, group.KIND_MODEL):
            problem = f"an instance group of {group.Kind.Name(group.kind)} lists GPUs"
            yield Problem("instances", problem, "Remove gpus, or make it KIND_GPU.", ("instance_group", "gpus"))


def _warmup(config: pb.ModelConfig) -> Iterator[Problem]:
    inputs = {tensor.name: tensor for tensor in config.input}
    controls = {control.name for control in config.sequence_batching.control_input}
    for sample in config.model_warmup if inputs else ():
        near = ("model_warmup", sample.name)
        if sample.batch_size > (largest := max(config.max_batch_size, 1)):
            problem = f"a warm-up has a batch_size of {sample.batch_size}, above {largest}, which crashes Triton"
            yield Problem("warmup", problem, "Lower it.", (*near, "batch_size"))
        if sample.batch_size == 0:  # Triton skips it
            continue
        for name in [name for name, tensor in inputs.items() if name not in sample.inputs and not tensor.optional]:
            yield Problem("warmup", f"a warm-up lacks the input '{name}'", "Give it every input.", near)
        for name, entry in sorted(sample.inputs.items()):
            if name not in controls:
                for problem, fix in _warmup_faults(entry, inputs.get(name)):
                    yield Problem("warmup", f"the warm-up's '{name}' {problem}", fix, (*near, name))


def _warmup_faults(entry: pb.ModelWarmup.Input, tensor: pb.ModelInput | None) -> Iterator[tuple[str, str]]:
    if tensor is None:
        yield "is not an input", "Remove it."
        return
    if entry.data_type != tensor.data_type:
        yield f"is {data_type(entry)}, and the input is {data_type(tensor)}", "Make them the same."
    if -1 in entry.dims or not fit(entry.dims, tensor.dims):
        yield (
            f"has the dims {list(entry.dims)}, and the input {list(tensor.dims)}",
            "Give real sizes, without the batch.",
        )
    if entry.random_data and entry.data_type in (pb.TYPE_INT32, pb.TYPE_INT64) and "id" in tensor.name.lower():
        yield "is random bytes, which as indices are far outside any table", "Use zero_data, or a file."
