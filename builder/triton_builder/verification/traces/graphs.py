"""Tells whether two traces compute the same."""

from typing import Any

import torch

SAMPLED = 64  # elements of a constant that stand for it


def fingerprint(graph: Any) -> int:
    """Hashes the operations and constants of a TorchScript graph, without the sizes that it was traced at."""
    numbers: dict[int, int] = {}

    def hash_of(block: Any) -> int:
        numbers.update({value.unique(): place for place, value in enumerate(block.inputs())})
        digest = 0
        for node in block.nodes():
            operands = tuple(numbers[value.unique()] for value in node.inputs())
            own = hash((node.kind(), _attributes(node), operands, *map(hash_of, node.blocks())))
            numbers.update({value.unique(): hash((own, place)) for place, value in enumerate(node.outputs())})
            if node.kind().endswith("_"):  # a write in place reaches the outputs through an alias
                digest = hash((digest, own))
        return hash((digest, *(numbers[value.unique()] for value in block.outputs())))

    return hash_of(graph)


def _attributes(node: Any) -> str:
    if node.kind() == "prim::GetAttr":
        return str(node.s("name"))
    if node.kind() != "prim::Constant" or node.output().type().kind() == "FunctionType":
        return ""
    if not isinstance(value := node.output().toIValue(), torch.Tensor):
        return repr(value)
    flat = value.reshape(-1)
    return repr([value.shape, flat[:: max(1, flat.numel() // SAMPLED)].tolist()])
