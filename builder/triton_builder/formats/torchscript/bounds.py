"""Makes a TorchScript graph fail a request that is outside its contract, before a kernel runs on it."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from triton_builder.core.contract import Contract
from triton_builder.formats.bounds import index_message, size_rules

# Whatever the values that go in, only the sizes bound what comes out.
BOUNDED_BY_SIZES = re.compile(
    r"(aten|prim)::(size|numel|dim|len|device|dtype|argmax|argmin|argsort|nonzero|multinomial|bucketize|searchsorted"
    r"|eq|ne|lt|le|gt|ge|isnan|isinf|(zeros|ones|empty)_like)"
)
SECOND_IS_AN_INDEX = re.compile(r"aten::(topk|sort|max|min)")
ALONG_A_DIM = re.compile(r"aten::(gather|index_(select|add|copy|fill)|scatter(_add|_reduce)?)_?")
SUBSCRIPT = re.compile(r"aten::index(_put_?)?")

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
        if not BOUNDED_BY_SIZES.fullmatch(node.kind()):
            outputs = list(node.outputs())[: 1 if SECOND_IS_AN_INDEX.fullmatch(node.kind()) else None]
            sources.update({value.unique(): followed for value in outputs})


def _lookups(node: Any) -> Iterator[tuple[Callable[..., None], Any, list[Any]]]:
    """Yields a function that checks an index of the node, the index, and the function's further arguments."""
    kind, operands = node.kind(), list(node.inputs())
    if kind in ("aten::embedding", "aten::embedding_bag"):
        yield _require_index, operands[1], [operands[0], 0, False]
    elif ALONG_A_DIM.fullmatch(kind):
        yield _require_index, operands[2], [operands[0], operands[1], "index_fill" in kind]
    elif kind == "aten::one_hot":
        yield _require_class, operands[0], [operands[1]]
    elif SUBSCRIPT.fullmatch(kind) and _is_tensor(operands[0]) and operands[1].node().kind() == "prim::ListConstruct":
        for axis, index in enumerate(operands[1].node().inputs()):
            if _is_tensor(index):
                yield _require_index, index, [operands[0], axis, True]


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
