"""config.pbtxt, as Triton's own ModelConfig message."""

from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from google.protobuf import json_format
from tritonclient.grpc import model_config_pb2 as pb
from tritonclient.utils import serialize_byte_tensor

from triton_builder.core.cases import Case
from triton_builder.core.contract import BATCH, Tensor, triton_type
from triton_builder.core.errors import InputError
from triton_builder.core.evidence import Evidence
from triton_builder.formats.base import Serving
from triton_builder.serving.api.settings import TASK_KIND
from triton_builder.spec.passthrough import parse_passthrough
from triton_builder.spec.schema import Ensemble, Model, Task
from triton_builder.system.cache.store import INITIAL_STATE, LABELS

CPU_CALL_COST, GPU_CALL_COST = 1, 16  # a call's own cost, in rows of the usual length
CALLED_VERSIONS = "called_versions"  # a parameter of tasks and front models, in which `deploy` pins what they call
FRONT_FIELDS = ("dynamic_batching", "response_cache")


def model_config(name: str, record: Evidence, model: Model, serving: Serving) -> pb.ModelConfig:
    batches = model.batching.enabled and record.unbatchable is None
    if record.contract.state:
        config = _signature(name, record, _most_merged_sequences(record, model))
        _add_sequence_batching(config, record, model, serving)
    else:
        config = _signature(name, record, record.contract.dims[BATCH].max if batches else 0)
    if config.max_batch_size > 1 and model.batching.dynamic:
        batcher = config.sequence_batching.oldest if record.contract.state else config.dynamic_batching
        batcher.SetInParent()
        batcher.max_queue_delay_microseconds = model.batching.max_queue_delay_us
        batcher.preferred_batch_size.extend(model.batching.preferred_sizes)
        for tensor in config.input:
            if model.batching.ragged and -1 in tensor.dims:
                tensor.allow_ragged_batch = True
    return _completed(config, record, model, serving)


def front_config(name: str, record: Evidence, model: Model) -> pb.ModelConfig:
    """Requests wait and merge here, so it takes the spec's batcher. The rest of `config` is the inner model's."""
    batching = model.batching.model_copy(update={"ragged": bool(model.batching.pad)})
    passed_on = {key: value for key, value in model.config.items() if key in FRONT_FIELDS}
    serving = Serving({"backend": "python", "parameters": {CALLED_VERSIONS: {"string_value": "{}"}}})
    config = model_config(name, record, model.model_copy(update={"batching": batching, "config": passed_on}), serving)
    for tensor in (*config.input, *config.output):
        tensor.ClearField("reshape")  # the inner model does that
    return config


def behind_front(model: Model) -> Model:
    """Returns the settings of the model behind a front."""
    batching = model.batching.model_copy(update={"dynamic": False})
    passed_on = {key: value for key, value in model.config.items() if key not in FRONT_FIELDS}
    return model.model_copy(update={"batching": batching, "config": passed_on})


def decoding_config(name: str, record: Evidence, task: Task, most_merged_rows: int) -> pb.ModelConfig:
    """Its instances are on the GPU that keeps their cache."""
    return _task_config(name, record, task, {"most_merged_rows": most_merged_rows}, instances={})


def single_pass_config(
    name: str, record: Evidence, task: Task, most_merged_rows: int, *, on_gpu: bool
) -> pb.ModelConfig:
    call_cost = GPU_CALL_COST if on_gpu else CPU_CALL_COST
    parameters = {"most_merged_rows": most_merged_rows, "rows_per_call_cost": call_cost}
    is_open = task.instances.device == "auto"
    return _task_config(name, record, task, parameters, instances={"kind": "KIND_CPU"} if is_open else {})


def _task_config(
    name: str, record: Evidence, task: Task, parameters: Mapping[str, object], instances: dict[str, Any]
) -> pb.ModelConfig:
    max_rows = record.contract.dims[BATCH].max
    # With a max_batch_size, Triton refuses inputs of different lengths, such as one query with many texts.
    config = _signature(name, record, max_rows if len(record.contract.inputs) == 1 else 0)
    # A task queues and merges requests itself. A dynamic batcher could bound Triton's own queue, but with a
    # max_queue_size it may miss that the instance is free again, and hold a request for half a second.
    for key, value in {TASK_KIND: record.task, "max_rows": max_rows, "max_queue": task.max_queue, **parameters}.items():
        config.parameters[key].string_value = str(value)
    return _completed(config, record, task, Serving({"backend": "python"}, instances=instances))


def gatherer_config(name: str, record: Evidence, task: Task) -> pb.ModelConfig:
    placed = Task(model=task.model, instances=task.instances)
    return _completed(_signature(name, record, 0), record, placed, Serving({"platform": record.platform}))


def _completed(config: pb.ModelConfig, record: Evidence, section: Model | Task, serving: Serving) -> pb.ModelConfig:
    instances = section.instances
    group = {"count": instances.count, "kind": f"KIND_{instances.device.upper()}", "gpus": instances.gpus}
    json_format.ParseDict(serving.config | {"instance_group": [group | serving.instances]}, config)
    labels = {file.split(".")[1]: file for file in record.files if file.startswith(LABELS)}  # labels.OUTPUT.*
    labels = {serving.names.get(output, output): file for output, file in labels.items()}
    for output in config.output:
        if output.name in labels:
            output.label_filename = labels[output.name]
    if record.decoupled:
        config.model_transaction_policy.decoupled = True
    config.MergeFrom(parse_passthrough(section.config))
    return config


def _most_merged_sequences(record: Evidence, model: Model) -> int:
    """Returns max_batch_size. Triton would merge states of different lengths, and give wrong answers with no error."""
    contract = record.contract
    if not (model.batching.enabled and all(tensor.shape[:1] == (BATCH,) for tensor in contract.tensors)):
        return 0
    return contract.dims[BATCH].max if model.batching.dynamic and not (record.unbatchable or contract.growing) else 1


def _add_sequence_batching(config: pb.ModelConfig, record: Evidence, model: Model, serving: Serving) -> None:
    batcher = config.sequence_batching
    batcher.max_sequence_idle_microseconds = round(model.sequences.idle_timeout * 1e6)
    batcher.oldest.max_candidate_sequences = model.sequences.max_live
    files = {}  # by state; each is named STATE.DIGEST.bin
    for path in map(PurePosixPath, record.files):
        if str(path.parent) == INITIAL_STATE:
            name = path.name.partition(".")[0]
            files[serving.names.get(name, name)] = path.name
    for tensor in [tensor for tensor in record.contract.inputs if tensor.name in record.contract.state]:
        dims, data_type = _dims(tensor, config.max_batch_size), triton_type(tensor.dtype)
        state = batcher.state.add(
            input_name=tensor.name, output_name=record.contract.state[tensor.name], data_type=data_type, dims=dims
        )
        # Without one, a sequence would start from uninitialised memory.
        data = {"data_file": files[tensor.name]} if tensor.name in files else {"zero_data": True}
        state.initial_state.add(name="initial", data_type=data_type, dims=[abs(size) for size in dims], **data)


def ensemble_config(name: str, record: Evidence, ensemble: Ensemble, step_batches: Mapping[str, int]) -> pb.ModelConfig:
    config = _signature(name, record, min(step_batches.values()))
    config.platform = "ensemble"
    one_per_row = {tensor.name for tensor in record.contract.tensors if tensor.shape == (BATCH,)}
    for step in record.steps:
        ambiguous = one_per_row & {*step.inputs.values(), *step.outputs.values()}
        if ambiguous and step_batches[step.model] and not config.max_batch_size:
            raise InputError(
                f"{name}: '{min(ambiguous)}' is [batch, 1] to {step.model}, which batches, but [batch] to the "
                "ensemble, in which another step does not",
                f"Set batching: false on {step.model}.",
            )
        config.ensemble_scheduling.step.add(
            model_name=step.model, model_version=-1, input_map=step.inputs, output_map=step.outputs
        )
    config.MergeFrom(parse_passthrough(ensemble.config))
    return config


def add_warmup(config: pb.ModelConfig, examples: Sequence[Case], runs: int) -> dict[str, bytes]:
    """Adds warm-up samples and returns their data files. Triton's random data would give NaNs and bad indices."""
    files = {}
    for index, example in enumerate(examples):
        if not all(array.size for array in example.inputs.values()):
            continue  # Triton refuses an empty sample
        sample = config.model_warmup.add(name=f"opt_{index}")
        if runs > 1:
            sample.count = runs
        sample.batch_size = example.sizes[BATCH] if config.max_batch_size else 1
        for tensor in config.input:
            array = example.inputs[tensor.name]
            row = array[:1] if config.max_batch_size else array  # Triton repeats it to fill the batch
            entry = sample.inputs[tensor.name]
            entry.data_type = tensor.data_type
            entry.dims.extend((row.shape[1:] or [1]) if config.max_batch_size else row.shape)
            entry.input_data_file = f"{tensor.name}.{index}.bin"
            files[f"warmup/{entry.input_data_file}"] = (
                serialize_byte_tensor(row).item() if row.dtype.kind == "O" else row.tobytes()
            )
    return files


def _signature(name: str, record: Evidence, max_batch_size: int) -> pb.ModelConfig:
    config, contract = pb.ModelConfig(name=name, max_batch_size=max_batch_size), record.contract.for_clients
    for entries, tensors in ((config.input, contract.inputs), (config.output, contract.outputs)):
        for tensor in tensors:
            dims = _dims(tensor, max_batch_size)
            if record.contract.state and not max_batch_size and tensor in contract.inputs:  # the state has one row
                dims = [1 if axis == BATCH else size for axis, size in zip(tensor.served_shape, dims, strict=True)]
            entry = entries.add(name=tensor.name, data_type=triton_type(tensor.dtype), dims=dims or [1])
            if tensor.optional and tensors is contract.inputs:
                entry.optional = True
            # `dims` cannot be empty, so one value per row travels as [batch, 1]. The step reshapes, not its ensemble.
            if not dims and not record.steps:
                entry.reshape.SetInParent()
    return config


def _dims(tensor: Tensor, max_batch_size: int) -> list[int]:
    dims = [axis if isinstance(axis, int) else -1 for axis in tensor.served_shape[1 if max_batch_size else 0 :]]
    return [*dims[:-1], -1] if tensor.width_varies else dims
