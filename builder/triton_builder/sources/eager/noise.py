"""Gives a model that samples the same noise in every run, so that two implementations of it can be compared.

The noise at a position is a table's entry at that position's index within its row. Unlike a seeded generator's, it is
the same in any runtime, and for a request alone or in a batch.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from triton_builder.core.cases import Array

Distribution = Literal["normal", "uniform"]

TABLE_LENGTH = 8191
MOST_DRAWS = 20_000  # in one run
MARGIN = 2**-8  # from 0 and 1, which half precision would round to

# By operator: its result, from the normal and uniform noise and its arguments.
FORMULAS: dict[str, Callable[[Tensor, Tensor, dict[str, Any]], Tensor]] = {
    "randn": lambda normal, uniform, given: normal,
    "rand": lambda normal, uniform, given: uniform,
    "normal": lambda normal, uniform, given: given["mean"] + given["std"] * normal,
    "uniform": lambda normal, uniform, given: given["from"] + (given["to"] - given["from"]) * uniform,
    "randint": lambda normal, uniform, given: ((low := given.get("low", 0)) + (given["high"] - low) * uniform).floor(),
    "exponential": lambda normal, uniform, given: -uniform.log() / given["lambd"],
    "bernoulli": lambda normal, uniform, given: uniform < given.get("p", given["self"]),
}


@functools.cache
def noise_table(distribution: Distribution, seed: int) -> Array:
    generator = np.random.default_rng(seed)
    if distribution == "normal":
        return generator.standard_normal(TABLE_LENGTH, np.float32)
    return generator.uniform(MARGIN, 1 - MARGIN, TABLE_LENGTH).astype(np.float32)


def generator_state() -> bytes:
    """Returns the state of torch's default generators, which every draw changes."""
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return b"".join(state.numpy().tobytes() for state in states)


class FixedNoise(TorchDispatchMode):
    """Replaces what torch's default generator draws, in eager, TorchScript and compiled code. Dropout stays random."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self._seed, self._draws = seed, 0

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        run = functools.partial(func, *args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return run()
        name, given = func.overloadpacket.__name__.removesuffix("_").removesuffix("_like"), _named(func, args, kwargs)
        if given.get("generator") is not None or _is_dropout(name, given):
            return run()
        if (draws := self._draws + 1) > MOST_DRAWS:
            raise RuntimeError("it keeps drawing when it is given the same noise again, as rejection sampling does")
        self._draws = draws
        if name == "multinomial" and given["self"].dim() == 2:
            return torch.stack([self._seeded(func, row, *args[1:], **kwargs or {}) for row in given["self"]])
        if name not in FORMULAS:
            return self._seeded(run)
        result = run()
        return result.copy_(FORMULAS[name](self._like(result, "normal"), self._like(result, "uniform"), given))

    def _like(self, tensor: Tensor, distribution: Distribution) -> Tensor:
        row = tensor.shape[1:]
        values = np.resize(noise_table(distribution, self._seed), math.prod(row)).reshape(row)
        return torch.from_numpy(values).to(tensor.device)

    def _seeded(self, run: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
        with torch.random.fork_rng(devices=None if torch.cuda.is_initialized() else []):
            torch.manual_seed(self._seed)
            return run(*args, **kwargs)


def _named(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    parameters = func._schema.arguments
    given = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)}
    return {one.name: one.default_value for one in parameters if one.has_default_value()} | given | (kwargs or {})


def _is_dropout(name: str, given: dict[str, Any]) -> bool:
    """Dropout draws a mask with one probability for all, or has an operator or an argument of its own."""
    has_one_probability = name == "bernoulli" and isinstance(given.get("p"), float)
    return has_one_probability or any("dropout" in word or word.startswith("train") for word in (name, *given))
