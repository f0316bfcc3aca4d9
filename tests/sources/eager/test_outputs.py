import collections
import dataclasses

import pytest
import torch

from triton_builder import InputError
from triton_builder.sources.eager.outputs import name_outputs

A, B, C = (torch.tensor(value) for value in (1, 2, 3))
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    loss: None
    states: list


@pytest.mark.parametrize(
    ("result", "wanted", "expected"),
    [
        (A, None, {"output": 1}),
        ((A, None, (B, C)), None, {"output_0": 1, "output_2_0": 2, "output_2_1": 3}),
        (Pair(A, B), None, {"left": 1, "right": 2}),
        (Result(A, None, [B, C]), None, {"logits": 1, "states_0": 2, "states_1": 3}),
        ((A, None, B), ["p", "q"], {"p": 1, "q": 2}),
        ({"a": A, "b": B}, ["b", "a"], {"b": 2, "a": 1}),
        ({"a": A, "cache": object()}, ["a"], {"a": 1}),
        (Result(A, None, [B, C]), {"last": "states.1", "first": 0}, {"last": 3, "first": 1}),
    ],
)
def test_naming(result, wanted, expected):
    assert [(name, int(tensor)) for name, tensor in name_outputs(result, wanted).items()] == list(expected.items())


@pytest.mark.parametrize(
    ("result", "wanted", "complaint"),
    [
        (None, None, "no tensor"),
        ((A, 3), None, "is a int"),
        ((A, B), ["p"], "has 1 names, but the model returns 2"),
        ({"a": A, "b": B}, ["b", "other"], "not its own 'b'"),
        ({"logits": A}, {"y": "logit"}, "did you mean 'logits'"),
        ((A, B), {"y": 2}, "no output 2"),
        ({"a.b": A, "a-b": B}, None, "distinct"),
    ],
)
def test_refusals(result, wanted, complaint):
    with pytest.raises(InputError, match=complaint):
        name_outputs(result, wanted)
