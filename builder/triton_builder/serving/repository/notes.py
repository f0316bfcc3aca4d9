"""What a model's manifest tells the user about how it is served."""

from triton_builder.core.contract import BATCH
from triton_builder.core.evidence import Evidence
from triton_builder.formats.base import Serving
from triton_builder.spec.schema import Model

FIRST_ROUTES = (None, "trace", "copy", "export")


def with_notes(evidence: Evidence, model: Model, serving: Serving) -> Evidence:
    """Adds the back end's own reason not to batch, and the notes on serving."""
    evidence = evidence.model_copy(update={"unbatchable": evidence.unbatchable or serving.unbatchable})
    notes = [*evidence.notes, *serving.notes]
    if reason := _why_batching_is_off(evidence, model):
        notes.append(f"Batching is off: {reason}.")
    if _has_rival_instances(evidence, model):
        notes.append("On a CPU, each of its instances takes every core. Set threads to the cores divided by instances.")
    details = [*evidence.details, *serving.details]
    if evidence.route not in FIRST_ROUTES:
        details.append(f"Exported by the route '{evidence.route}'.")
    return evidence.model_copy(update={"notes": notes, "details": details})


def _has_rival_instances(evidence: Evidence, model: Model) -> bool:
    """The serving machine's cores are not known here, so `threads` cannot have that default."""
    is_on_cpu = evidence.gpu is None or model.instances.kind == "cpu"
    return is_on_cpu and model.format in ("onnx", "torchscript") and model.instances.count > 1 and not model.threads


def _why_batching_is_off(evidence: Evidence, model: Model) -> str | None:
    """Returns a reason only where the user would have expected batches."""
    contract = evidence.contract
    if BATCH in contract.dims:
        if contract.growing and contract.dims[BATCH].max > 1:
            return "its state grows, and Triton would merge states of different lengths"
        return evidence.unbatchable
    first_dims = [axis for tensor in contract.inputs for axis in tensor.shape[:1] if axis in contract.dims]
    if evidence.unbatchable and model.batching.enabled and first_dims:
        return f"only a dim named '{BATCH}' is Triton's batch, and '{first_dims[0]}' is not"
    return None
