"""Collects the numbers that running functions could compare a value with."""

import inspect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FrameType, ModuleType

import torch

MOST = 16
MOST_ITEMS = 12  # of one collection
DEEPEST = 3  # attributes in a row, as in self.model.config.eos_token_id


def numbers_at_hand(frames: Iterable[FrameType]) -> list[float]:
    """Returns the numbers that these functions name: globals, attributes, arguments and literals."""
    found = (number for frame in frames for value in _named(frame) for number in _numbers(value))
    return list(dict.fromkeys(found))[:MOST]


def _named(frame: FrameType) -> Iterator[object]:
    code, scope = frame.f_code, frame.f_locals
    given = (*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars)
    names = [name for part in _parts(code) for name in part.co_names]
    values = [frame.f_globals[name] for name in names if name in frame.f_globals]
    values += [scope[name] for name in given if name in scope]
    yield from values
    owners = [*values, *scope.values()]
    for _ in range(DEEPEST):
        owners = [value for owner in owners for value in _attributes(owner, names)]
        yield from owners
    yield from (constant for part in _parts(code) for constant in part.co_consts)


def _parts(code: CodeType) -> Iterator[CodeType]:
    """Yields a function's code, and that of its comprehensions and lambdas."""
    yield code
    yield from (part for inner in code.co_consts if isinstance(inner, CodeType) for part in _parts(inner))


def _attributes(owner: object, names: Sequence[str]) -> Iterator[object]:
    """Reads them without running the owner's code."""
    if not isinstance(owner, torch.Tensor | ModuleType):
        children = dict(owner.named_children()) if isinstance(owner, torch.nn.Module) else {}
        found = (inspect.getattr_static(owner, name, children.get(name)) for name in names)
        yield from (value for value in found if value is not None)


def _numbers(value: object) -> Iterator[float]:
    items: Iterable[object] = [value]
    if isinstance(value, dict):
        items = itertools.chain.from_iterable(itertools.islice(value.items(), MOST_ITEMS))
    elif isinstance(value, tuple | list | set | frozenset):
        items = itertools.islice(value, MOST_ITEMS)
    return (item for item in items if isinstance(item, int | float) and abs(item) < 2**63)
