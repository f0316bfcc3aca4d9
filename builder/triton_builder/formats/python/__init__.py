"""A user's own Triton Python model. Nothing is exported: its files go to the server as they are."""

import posixpath
from collections.abc import Iterator

from triton_builder.core.evidence import Evidence
from triton_builder.core.releases import Release
from triton_builder.formats.base import Format, Serving
from triton_builder.spec.schema import Model

EXPORT_KEYS = {"precision", "keep_fp32", "calibration", "prepare", "batch_axis", "export_as", "threads"}
MODULE_KEYS = {"module", "method", "constants"}


class Python(Format):
    name = "python"

    def wrong_settings(self, model: Model, release: Release) -> Iterator[tuple[str, str]]:
        dtypes = {name: tensor.dtype for name, tensor in model.inputs.items()}
        dtypes |= {name: output.dtype for name, output in model.declared_outputs.items()}
        if model.state:
            yield "state", "Triton carries none for a Python model; set config.sequence_batching, and keep it in a dict"
        if isinstance(model.tolerance, dict):
            yield "tolerance", "a Python model takes a number; give criteria to the models that it calls"
        if model.code is None:
            yield "code", "a Python model needs its file or folder"
        if not model.outputs or len(model.declared_outputs) < len(model.outputs):
            yield "outputs", "a Python model declares each output's dtype, as in {text: {dtype: string}}"
        if model.source and (strings := [name for name, dtype in dtypes.items() if dtype == "string"]):
            yield "source", f"a module cannot take or give '{strings[0]}', a string; remove the source"
        for key in sorted(model.model_fields_set & (EXPORT_KEYS if model.source else EXPORT_KEYS | MODULE_KEYS)):
            yield key, "a Python model is not exported" if key in EXPORT_KEYS else "this needs a source"
        for name, tensor in model.inputs.items():
            if tensor.dtype == "string" and not (tensor.values or model.example_function or model.example_files):
                yield "inputs", f"'{name}' is a string, so it needs 'values', or the model 'examples'"
        if options := [line for line in model.requirements if line.lstrip().startswith("-")]:
            yield "requirements", f"'{options[0]}' is an option of pip, not a package"
        if len({posixpath.basename(file) for file in model.files}) < len(model.files):
            yield "files", "two have the same name"

    def serving(self, evidence: Evidence, model: Model, release: Release) -> Serving:
        """Defaults to CPU instances, since Triton would otherwise start a Python process for each GPU."""
        is_open = model.instances.device == "auto"
        return Serving({"backend": "python"}, instances={"kind": "KIND_CPU"} if is_open else {})
