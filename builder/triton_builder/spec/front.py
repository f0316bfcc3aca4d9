"""The rules for optional inputs and padding, which put a model in front of the exported one."""

from collections.abc import Iterator, Mapping

from triton_builder.core.axes import dims_in
from triton_builder.core.contract import BATCH, Dim
from triton_builder.core.errors import suggest
from triton_builder.spec.schema import STEP, Model


def wrong_front(model: Model) -> Iterator[tuple[str, str]]:
    key, what = ("inputs", "a default") if model.defaults else ("batching", "'pad'")
    if model.has_front and model.has_own_code:
        yield key, f"{what} goes with an exported model; a Python model's own code can do that"
    if model.has_front and (model.state or model.method == STEP):
        yield key, f"{what} does not go with state, or with a decoder's cache"
    if model.defaults.keys() == model.inputs.keys():
        yield "inputs", "every input has a default, and a request needs one of its own"
    if model.batching.pad and not (model.batching.enabled and model.batching.dynamic):
        yield "batching", "'pad' merges requests, so it needs 'enabled' and 'dynamic'"
    if not model.batching.pad and any(tensor.pad_with is not None for tensor in model.inputs.values()):
        yield "inputs", "'pad_with' needs batching.pad, which names the dim to pad"


def wrong_front_sizes(model: Model, dims: Mapping[str, Dim]) -> Iterator[tuple[str, str]]:
    lengths = [dim for dim in dims if dim != BATCH]
    for dim in [dim for default in model.defaults.values() for dim in dims_in(default) if dim not in dims]:
        yield "inputs", f"a default is a number or a dim, and no shape has '{dim}'; {suggest(dim, dims)}"
    for dim in model.batching.pad:
        if dim not in lengths:
            yield (
                "batching",
                f"'pad' takes dims of the inputs other than the batch, not '{dim}'; {suggest(dim, lengths)}",
            )
