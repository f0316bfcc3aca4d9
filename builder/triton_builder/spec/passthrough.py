"""Parses a model's `config` key, which holds further ModelConfig fields, against Triton's own definition."""

from typing import Any

from google.protobuf import json_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from triton_builder.core.errors import suggest

# Fields that the checks depend on, and the keys of the spec that set them.
DERIVED = {
    "name": "the model's name",
    "platform": "'format'",
    "backend": "'format'",
    "runtime": "'format'",
    "default_model_filename": "'format'",
    "cc_model_filenames": "'format'",
    "input": "'inputs'",
    "output": "'outputs'",
    "max_batch_size": "the 'batch' dim",
    "instance_group": "'instances'",
    "model_warmup": "'warmup'",
    "ensemble_scheduling": "'ensembles'",
}


def parse_passthrough(fields: dict[str, Any]) -> ModelConfig:
    known = ModelConfig.DESCRIPTOR.fields_by_name
    for name in fields:
        if name in DERIVED:
            raise ValueError(f"'{name}' is generated from {DERIVED[name]}; set that instead")
        if name not in known:
            raise ValueError(f"Triton's ModelConfig has no field '{name}'; {suggest(name, known)}")
    if isinstance(parameters := fields.get("parameters"), dict):
        fields = fields | {"parameters": {key: _parameter(value) for key, value in parameters.items()}}
    try:
        return json_format.ParseDict(fields, ModelConfig())
    except (json_format.ParseError, TypeError) as error:
        raise ValueError(" ".join(str(error).split())) from error


def _parameter(value: object) -> object:
    if isinstance(value, dict):
        return value
    return {"string_value": str(value).lower() if isinstance(value, bool) else str(value)}
