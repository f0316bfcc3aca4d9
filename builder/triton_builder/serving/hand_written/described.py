"""Makes a manifest from a config, so that the commands can talk to a model that this tool did not build."""

from collections.abc import Sequence
from typing import Any

from tritonclient.grpc import model_config_pb2 as pb

from triton_builder.core.contract import BATCH, Contract, Dim, Tensor
from triton_builder.core.errors import InputError
from triton_builder.core.evidence import Step
from triton_builder.core.manifest import Manifest
from triton_builder.core.releases import DEFAULT_RELEASE
from triton_builder.serving.api.settings import TASK_KIND
from triton_builder.serving.hand_written.folder import AOTI, ENSEMBLE, ONNX, PLAN, PYTHON, TORCHSCRIPT, data_type
from triton_builder.spec.schema import DEFAULT_TOLERANCE
from triton_builder.system.digests import digest_of

LENGTH = "length"  # a config does not say which axes belong together, so all that vary are this one dim
LONGEST, USUAL_LENGTH, USUAL_SIDE = 2**24, 32, 224
FORMATS = {
    ONNX: "onnx",
    TORCHSCRIPT: "torchscript",
    AOTI: "aoti",
    PLAN: "tensorrt",
    PYTHON: "python",
    ENSEMBLE: "ensemble",
}


def described(name: str, config: pb.ModelConfig, platform: str, version: int, calls: Sequence[str] = ()) -> Manifest:
    on_gpu = platform == PLAN or any(group.kind == group.KIND_GPU or group.gpus for group in config.instance_group)
    steps = config.ensemble_scheduling.step
    contract = contract_of(name, config)
    task = config.parameters[TASK_KIND].string_value if TASK_KIND in config.parameters else None
    fields: dict[str, Any] = {
        "format": FORMATS.get(platform, "other"),
        "target": "gpu" if on_gpu else "cpu",
        "max_batch_size": contract.dims[BATCH].max if task else config.max_batch_size,
    }
    return Manifest(
        **fields,
        name=name,
        version=version,
        hand_written=True,
        platform=platform,
        level="compiled",
        contract=contract,
        tolerance=DEFAULT_TOLERANCE["fp32"],
        steps=[Step(model=one.model_name, inputs=dict(one.input_map), outputs=dict(one.output_map)) for one in steps],
        calls=list(calls),
        task=task,
        decoupled=config.model_transaction_policy.decoupled,
        weights=[],
        tools={},
        triton=DEFAULT_RELEASE,
        dynamic_batching=config.HasField("dynamic_batching"),
        takes_sequences=config.HasField("sequence_batching"),
        needs_gpu=on_gpu,
        needs_python=platform == PYTHON,
        fingerprint=digest_of([name, version, str(config)]),
    )


def contract_of(name: str, config: pb.ModelConfig) -> Contract:
    if not config.input or not config.output:
        raise InputError(
            f"{name}'s config does not list its inputs and outputs",
            "List them. Or start Triton, which completes the config, and name it with --url alone.",
        )
    inputs = tuple(_tensor(name, entry, config, optional=entry.optional) for entry in config.input)
    outputs = tuple(_tensor(name, entry, config, optional=False) for entry in config.output)
    dims = {}
    if any(BATCH in tensor.shape for tensor in inputs):
        rows = int(config.parameters["max_rows"].string_value) if TASK_KIND in config.parameters else None
        dims[BATCH] = Dim(min=1, opt=1, max=rows or config.max_batch_size or LONGEST)
    if open_axes := max(tensor.shape.count(LENGTH) for tensor in inputs):
        dims[LENGTH] = Dim(min=1, opt=USUAL_SIDE if open_axes > 1 else USUAL_LENGTH, max=LONGEST)
    return Contract(dims=dims, inputs=inputs, outputs=outputs)


def _tensor(model: str, entry: pb.ModelInput, config: pb.ModelConfig, *, optional: bool) -> Tensor:
    dtype: Any = data_type(entry).removeprefix("TYPE_").lower().replace("fp", "float")
    if dtype in ("bf16", "invalid"):
        raise InputError(f"{model}: '{entry.name}' is {data_type(entry)}, which this tool cannot send or read")
    shape = [size if size >= 0 else LENGTH for size in entry.dims]
    if config.max_batch_size:
        shape.insert(0, BATCH)
    elif len(shape) > 1 and shape[0] == LENGTH:
        shape[0] = BATCH
    return Tensor(name=entry.name, dtype=dtype, shape=tuple(shape), optional=optional)
