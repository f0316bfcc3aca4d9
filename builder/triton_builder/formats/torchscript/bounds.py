"""Makes a TorchScript graph fail a request that is outside its contract, before a kernel runs on it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from triton_builder.core.contract import Contract
from triton_builder.formats.bounds import ALONG_A_DIM, BOUNDED_BY_SIZES, SECOND_IS_AN_INDEX, index_message, size_rules

Sources = dict[int, frozenset[str]]  # by a value's number: the inputs whose values it follows
Check = tuple[Callable[..., None], list[Any]]  # a function below, and its arguments


def enforce_bounds(traced: Any, contract: Contract) -> None:
    graph = traced.graph
    if any(_index_checks(traced.inlined_graph, contract)):
        torch._C._jit_pass_inline(graph)
        for node, check in list(_index_checks(graph, contract)):
            _insert(graph, node, check)
    first, inputs = next(graph.nodes(), graph.return_node()), _inputs(graph)
    for rule in size_rules(contract):
        place, other = rule.place, rule.same_as
        bounds = [rule.lowest, rule.highest, rule.sizes.step]
        arguments = [inputs[place.input], place.axis, inputs[other.input], other.axis, *bounds, rule.message]
        _insert(graph, first, (_require_size, arguments))


def _insert(graph: Any, before: Any, check: Check) -> None:
    function, arguments = check
    with graph.insert_point_guard(before):
        values = [one if isinstance(one, torch._C.Value) else graph.insertConstant(one) for one in arguments]
        graph.insertGraph(torch.jit.script(function).graph, values)


def _inputs(graph: Any) -> list[Any]:
    return list(graph.inputs())[1:]  # the first is the module


def _index_checks(graph: Any, contract: Contract) -> Iterator[tuple[Any, Check]]:
    """Yields each node that looks a request's values up in a table, with the check that it needs."""
    pairs = zip(_inputs(graph), contract.inputs, strict=True)
    return _checks_in(graph, {value.unique(): frozenset([tensor.name]) for value, tensor in pairs})


def _checks_in(block: Any, sources: Sources) -> Iterator[tuple[Any, Check]]:
    def of(values: Iterator[Any]) -> frozenset[str]:
        return frozenset().union(*(sources.get(value.unique(), ()) for value in values))

    for node in block.nodes():
        for function, index, arguments in _lookups(node):
            if inputs := sources.get(index.unique()):
                yield node, (function, [index, *arguments, index_message(inputs)])
        followed = of(node.inputs())
        for inner in node.blocks():
            sources.update({value.unique(): followed for value in inner.inputs()})
            yield from _checks_in(inner, sources)
            followed |= of(inner.outputs())
        if _operator(node) not in BOUNDED_BY_SIZES:
            outputs = list(node.outputs())[: 1 if _operator(node) in SECOND_IS_AN_INDEX else None]
            sources.update({value.unique(): followed for value in outputs})


def _lookups(node: Any) -> Iterator[tuple[Callable[..., None], Any, list[Any]]]:
    """Yields a function that checks an index of the node, the index, and the function's further arguments."""
    name, operands = _operator(node), list(node.inputs())
    if name in ("embedding", "embedding_bag"):
        yield _require_index, operands[1], [operands[0], 0, False]
    elif name in ALONG_A_DIM:
        yield _require_index, operands[2], [operands[0], operands[1], name == "index_fill"]
    elif name == "one_hot":
        yield _require_class, operands[0], [operands[1]]
    elif name in ("index", "index_put") and _is_tensor(operands[0]):
        for axis, index in _subscripts(operands[1].node()):
            yield _require_index, index, [operands[0], axis, True]


def _subscripts(listing: Any) -> Iterator[tuple[int, Any]]:
    """Yields each tensor in a list of indices, with its axis. A mask takes up as many axes as it has."""
    axis = 0
    for index in listing.inputs() if listing.kind() == "prim::ListConstruct" else ():
        if not _is_tensor(index):
            axis += 1
            continue
        yield axis, index
        dtype = index.type().scalarType()
        if dtype is None:  # in scripted code, so the axes of those that follow are unknown
            return
        axis += index.type().dim() if dtype in ("Bool", "Byte") else 1


def _operator(node: Any) -> str:
    return str(node.kind().partition("::")[2].removesuffix("_"))


def _is_tensor(value: Any) -> bool:
    return bool(value.type().kind() == "TensorType")


# These are compiled into the artifact.


def _require_size(
    tensor: Tensor, axis: int, other: Tensor, other_axis: int, lowest: int, highest: int, step: int, message: str
) -> None:
    size = tensor.size(axis)
    if size < lowest or size > highest or (size - lowest) % step != 0 or size != other.size(other_axis):
        raise ValueError(message)


def _require_index(index: Tensor, table: Tensor, axis: int, counts_from_end: bool, message: str) -> None:
    is_mask = index.dtype == torch.bool or index.dtype == torch.uint8
    if index.numel() > 0 and not is_mask and not index.is_meta:
        length = table.size(axis)
        lowest, highest = torch.aminmax(index)
        if int(lowest) < (-length if counts_from_end else 0) or int(highest) >= length:
            raise ValueError(message)


def _require_class(index: Tensor, classes: int, message: str) -> None:
    if index.numel() > 0 and not index.is_meta:
        lowest, highest = torch.aminmax(index)
        if int(lowest) < 0 or (classes >= 0 and int(highest) >= classes):
            raise ValueError(message)
