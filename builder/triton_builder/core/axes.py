"""The axes of a shape. Each is a fixed size, a dim's name, or arithmetic on dims such as `frames // 4`."""

import ast
import bisect
import functools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

Axis = int | str

MOST_CHARACTERS = 200
OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def normalized(text: str) -> str:
    """Returns an axis in its one spelling. Raises ValueError unless it is a name, or arithmetic that grows with dims.

    An axis that never shrinks has its smallest and largest size at the corners of the dims, which profiles rely on.
    """
    if (text := text.strip()).isidentifier() and text.isascii():
        return text
    tree = _parsed(text)
    _require_growing(tree, text)
    if not dims_in(text):
        raise ValueError(f"{text!r} names no dim; write a fixed size as a number, without quotes")
    return ast.unparse(tree)


def dims_in(axis: Axis | float) -> list[str]:
    if not isinstance(axis, str):
        return []
    return [axis] if axis.isidentifier() else [one.id for one in ast.walk(_parsed(axis)) if isinstance(one, ast.Name)]


def is_derived(axis: Axis) -> bool:
    return isinstance(axis, str) and not axis.isidentifier()


def is_known(axis: Axis, dims: Collection[str]) -> bool:
    """Whether these dims decide the axis. A discovered axis that follows none has a name of its own."""
    return all(dim in dims for dim in dims_in(axis))


def size_of(axis: Axis, sizes: Mapping[str, int]) -> int:
    if isinstance(axis, int):
        return axis
    return sizes[axis] if axis.isidentifier() else _evaluated(_parsed(axis), sizes)


def value_at(value: float | str, sizes: Mapping[str, int]) -> float:
    """Returns a number that a spec may also give as an axis, such as the bound of a range."""
    return size_of(value, sizes) if isinstance(value, str) else value


def shape_at(shape: Iterable[Axis], sizes: Mapping[str, int]) -> list[int]:
    return [size_of(axis, sizes) for axis in shape]


def substituted(axis: str, definitions: Mapping[str, str]) -> str:
    """Returns the axis with each of these dims replaced by its definition."""

    class Inliner(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return ast.parse(definitions.get(node.id, node.id), mode="eval").body

    if axis.isidentifier():
        return definitions.get(axis, axis)
    return ast.unparse(Inliner().visit(ast.parse(axis, mode="eval").body))


def solve(lengths: Iterable[tuple[Axis, int]], ranges: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """Returns the sizes of the dims that give axes these lengths, if any do. The caller checks that they fit.

    A dim that only occurs in arithmetic gets the smallest of its `ranges` that can reach the lengths.
    """
    pairs, sizes = list(lengths), dict[str, int]()
    for axis, length in pairs:
        if isinstance(axis, str) and axis.isidentifier():
            sizes.setdefault(axis, length)

    def reaches(dim: str, size: int) -> bool:
        trial = {name: choices[-1] for name, choices in ranges.items()} | sizes | {dim: size}
        return all(size_of(axis, trial) >= length for axis, length in pairs if dim in dims_in(axis))

    for dim in [dim for axis, _ in pairs for dim in dims_in(axis)]:
        if dim not in sizes:
            index = bisect.bisect_left(ranges[dim], True, key=functools.partial(reaches, dim))
            sizes[dim] = ranges[dim][min(index, len(ranges[dim]) - 1)]
    return sizes


@functools.cache
def _parsed(text: str) -> ast.expr:
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"an axis may have {MOST_CHARACTERS} characters")
    try:
        return ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError):
        raise _not_an_axis(text) from None


def _require_growing(node: ast.expr, text: str) -> None:
    if isinstance(node, ast.Name) or (isinstance(node, ast.Constant) and type(node.value) is int):
        return
    if not isinstance(node, ast.BinOp) or type(node.op) not in OPERATORS:
        raise _not_an_axis(text)
    if isinstance(node.op, ast.Sub | ast.FloorDiv) and not (isinstance(node.right, ast.Constant) and node.right.value):
        raise ValueError(f"{text!r} may subtract and divide only by a number above 0, so that it grows with its dims")
    _require_growing(node.left, text)
    _require_growing(node.right, text)


def _not_an_axis(text: str) -> ValueError:
    return ValueError(f"expected a dim's name, or dims and whole numbers with + - * and //, got {text!r}")


def _evaluated(node: ast.expr, sizes: Mapping[str, int]) -> int:
    if isinstance(node, ast.BinOp):
        return OPERATORS[type(node.op)](_evaluated(node.left, sizes), _evaluated(node.right, sizes))
    return sizes[node.id] if isinstance(node, ast.Name) else int(ast.literal_eval(node))
