"""Says how the contract of a model has changed for its clients."""

from collections.abc import Iterable, Iterator

from triton_builder.core.contract import BATCH, Dim, Tensor
from triton_builder.core.manifest import Manifest


def losses(old: Manifest, new: Manifest) -> Iterator[str]:
    """Describes the requests that the new version would reject, and the outputs that it would lack."""
    if bool(old.max_batch_size) != bool(new.max_batch_size):
        yield f"batching would be turned {'on' if new.max_batch_size else 'off'}"
    before, after = old.contract.for_clients, new.contract.for_clients
    lost = (_forms(before.inputs, old) - _forms(after.inputs, new)) | (
        _forms(before.outputs, old) - _forms(after.outputs, new)
    )
    demanded = _forms(_required(after.inputs), new) - _forms(_required(before.inputs), old)
    were_optional = _forms(before.inputs, old) & demanded
    for name in sorted(name for name, *_ in were_optional):
        yield f"the input '{name}' would no longer be optional"
    for name in sorted({name for name, *_ in lost | (demanded - were_optional)}):
        yield f"the tensor '{name}' is not the same as in the served version"
    if not (old.hand_written or new.hand_written):  # a config does not say which dim an axis follows
        shapes = {tensor.name: tensor.shape for tensor in after.inputs}
        for tensor in before.inputs:
            if shapes.get(tensor.name, tensor.shape) != tensor.shape:
                yield f"the axes of '{tensor.name}' follow other dims than in the served version"
    for name, dim in _known_dims(old).items():
        if name in _known_dims(new) or not new.hand_written:
            wider = after.dims[name].sizes if name in after.dims else ()
            for size in [size for size in (dim.max, *dim.sizes[:2]) if size not in wider]:
                yield f"it would no longer take {name}={size}"


def changed_defaults(old: Manifest, new: Manifest) -> Iterator[str]:
    defaults = {tensor.name: tensor.default for tensor in new.contract.inputs if tensor.default is not None}
    for tensor in old.contract.inputs:
        if tensor.default is not None and defaults.get(tensor.name, tensor.default) != tensor.default:
            yield f"the default of '{tensor.name}' would be {defaults[tensor.name]}, not {tensor.default}"


def changes(old: Manifest, new: Manifest) -> Iterator[str]:
    """Describes every difference, also one that no client would notice."""
    before, after = old.contract.for_clients, new.contract.for_clients
    for side, one, other in (("input", before.inputs, after.inputs), ("output", before.outputs, after.outputs)):
        was = {tensor.name: _said(tensor, old) for tensor in one}
        now = {tensor.name: _said(tensor, new) for tensor in other}
        yield from _differences(side, was, now)
    was, now = ({name: _range(dim) for name, dim in _known_dims(manifest).items()} for manifest in (old, new))
    for name in dict.fromkeys([*was, *now]):
        if (first := was.get(name, "any size")) != (second := now.get(name, "any size")):
            yield f"{name} was {first}, and is {second}"


def _differences(side: str, was: dict[str, str], now: dict[str, str]) -> Iterator[str]:
    for name in dict.fromkeys([*was, *now]):
        if name not in now:
            yield f"the {side} '{name}' is gone"
        elif name not in was:
            yield f"the {side} '{name}' is new: {now[name]}"
        elif was[name] != now[name]:
            yield f"the {side} '{name}' was {was[name]}, and is {now[name]}"


def _known_dims(manifest: Manifest) -> dict[str, Dim]:
    """A config tells only the batch."""
    dims = manifest.contract.for_clients.dims
    if not manifest.hand_written:
        return dims
    return {BATCH: dims[BATCH]} if manifest.max_batch_size else {}


def _range(dim: Dim) -> str:
    return f"from {dim.min} to {dim.max}" + (f" in steps of {dim.step}" if dim.step > 1 else "")


def _said(tensor: Tensor, manifest: Manifest) -> str:
    default = "" if tensor.default is None else f", by default {tensor.default}"
    return f"{tensor.dtype} {list(_as_sent(tensor, manifest))}{default}"


def _forms(tensors: Iterable[Tensor], manifest: Manifest) -> set[tuple[str, str, object]]:
    return {(tensor.name, tensor.dtype, _as_sent(tensor, manifest)) for tensor in tensors}


def _as_sent(tensor: Tensor, manifest: Manifest) -> tuple[int, ...]:
    shape = tuple(axis if isinstance(axis, int) else -1 for axis in tensor.served_shape)
    return (-1, 1) if manifest.max_batch_size and len(shape) == 1 else shape


def _required(inputs: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in inputs if not tensor.optional]
