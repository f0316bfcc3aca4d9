"""PyTorch's own operator samples as functions of their tensors, and edge values to call them with."""

import functools
import math
import random

import torch
from torch.utils import _pytree as pytree

ORDINARY = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.0, -2.5, 3.0, -7.0]
FLOATS = [
    ORDINARY,
    [0.0],
    [0.0, 1.0],
    [-1.0, -3.0],
    [0.1, 0.25, 0.5, 0.75, 1.0],
    [1.0, 2.0, 5.0, 30.0],
    [*ORDINARY, 30.0, -30.0, 100.0, -100.0],
    [1000.0, -1000.0, 2e4, -2e4, 3e9, -3e9, 1.0],
    [1e-4, -1e-4, 1e-9, -1e-9, 1e-20, 0.0, 1.0],
    [-math.inf, 0.0, 1.0, -2.0],  # as in a mask
]
INTEGERS = [[0, 1, -1, 2, -2, 3, -7, 10], [0], [0, 1], [-1, -3], [1, 2, 5], [2**24 + 1, -(2**24) - 3, 2**33 + 1, 3, -2]]
POOLS = {torch.float32: FLOATS, torch.int64: INTEGERS, torch.bool: [[False, True], [False], [True]]}


class Sample:
    """One call of an operator. Its tensors are the inputs of the export, and its other arguments are constants."""

    def __init__(self, operator, sample):
        self.operator, self.name, self.args, self.options = operator, operator.full_name, sample.args, sample.kwargs
        self._leaves, self._layout = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.tensors = [leaf.detach() for leaf in self._leaves if isinstance(leaf, torch.Tensor)]
        self.tensors = [one.contiguous() if one.layout == torch.strided else one for one in self.tensors]
        self.is_elementwise = any(kind.__name__.endswith("UfuncInfo") for kind in type(operator).__mro__)

    def __call__(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._layout)
        results = pytree.tree_leaves(self.operator.op(*args, **kwargs))
        tensors = [one for one in results if isinstance(one, torch.Tensor)]
        return [torch.view_as_real(one.resolve_conj()) if one.is_complex() else one for one in tensors]

    def __repr__(self):
        shown = [f"{one.dtype}{list(one.shape)}"[6:] if isinstance(one, torch.Tensor) else one for one in self._leaves]
        return f"{self.name}{pytree.tree_unflatten(shown, self._layout)}"

    def answer(self, tensors):
        """Returns PyTorch's results, or None outside the operator's domain."""
        try:
            return self(*(tensor.clone() for tensor in tensors))
        except Exception:
            return None

    @functools.cached_property
    def outputs(self):
        return len(self.answer(self.tensors))

    def is_servable(self):
        """Whether Triton can carry its tensors, and it draws no random number."""
        state = torch.get_rng_state()
        results = self.tensors and self.answer(self.tensors)
        return (
            bool(results)
            and torch.equal(state, torch.get_rng_state())
            and all(
                one.layout == torch.strided and not one.is_complex() and one.dtype != torch.bfloat16 and one.numel()
                for one in (*self.tensors, *results)
            )
        )

    def draws(self):
        """Yields the sample's own values, then edge values: in all tensors, and in the first alone."""
        yield self.tensors
        generator = torch.Generator().manual_seed(0)

        def pick(pool, like):
            return pool[torch.randint(len(pool), like.shape, generator=generator)].reshape(like.shape)

        def edges(position, tensor, turn):
            if tensor.dtype in POOLS and (tensor.dtype != torch.int64 or self.is_elementwise or not position):
                pools = POOLS[tensor.dtype]
                return pick(torch.tensor(pools[turn % len(pools)], dtype=tensor.dtype), tensor)
            repeats = pick(tensor.flatten(), tensor)  # probably indices, which have to stay in range
            return -1 - repeats if tensor.dtype == torch.int64 and turn % 4 == 3 else repeats

        for turn in range(len(FLOATS)):
            drawn = [edges(position, tensor, turn) for position, tensor in enumerate(self.tensors)]
            yield drawn
            if len(drawn) > 1:
                yield [drawn[0], *self.tensors[1:]]
                yield [edges(position, tensor, turn + position) for position, tensor in enumerate(self.tensors)]
            elif drawn[0].numel() < 20:
                yield [edges(0, drawn[0], turn)]


def samples_of(operator, dtype, limit):
    """Returns up to `limit` samples, the same ones on every run."""
    torch.manual_seed(0)
    samples = [Sample(operator, sample) for sample in operator.sample_inputs("cpu", dtype)]
    random.Random(0).shuffle(samples)
    samples.sort(key=lambda sample: all(tensor.numel() < 2 for tensor in sample.tensors))
    chosen = []
    for sample in samples:
        if len(chosen) < limit and sample.is_servable():
            chosen.append(sample)
    return chosen
