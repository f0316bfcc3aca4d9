"""Finds the parts of a dict or tuple argument, from how a method's source uses it."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from typing import Any


def parts_of(function: Callable[..., Any], parameter: str) -> list[str]:
    """Returns its keys or indices, or nothing if it seems to be a tensor."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return []

    def is_it(node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id == parameter

    keys: dict[str, None] = {}
    for node in sorted((node for node in ast.walk(tree) if hasattr(node, "lineno")), key=_place):
        match node:
            case ast.Subscript(value=value, slice=ast.Constant(value=str(key)), ctx=ast.Load()) if is_it(value):
                keys[key] = None
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=value) if is_it(value):
                return [str(index) for index in range(len(targets))]
            case ast.arg(arg=name, annotation=ast.Subscript(value=kind, slice=ast.Tuple(elts=items))) if (
                name == parameter
            ):
                is_open = any(isinstance(item, ast.Constant) for item in items)  # tuple[Tensor, ...]
                if ast.unparse(kind).lower().endswith("tuple") and not is_open:
                    return [str(index) for index in range(len(items))]
    return [key for key in keys if "." not in key]


def _place(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset
