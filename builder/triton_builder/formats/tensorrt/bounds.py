"""Makes a plan give visibly no answer to a request that is outside its contract.

TensorRT refuses sizes outside a profile, and a plan has no way to fail any other request. So it keeps each index
inside its table, and returns NaN, or the lowest integer, for the rows that had a bad index or a size between steps.
"""

import functools

import numpy as np
import onnx

from triton_builder.core.contract import BATCH, Contract, Tensor
from triton_builder.formats.bounds import size_rules
from triton_builder.formats.onnx.bounds import broken_rules
from triton_builder.formats.onnx.lookups import Lookup, replace_indices
from triton_builder.formats.onnx.nodes import Nodes, rename
from triton_builder.sources.checkpoints.onnx_file import opset_of
from triton_builder.verification.traces.observation import Tables


def blank_bad_rows(model: onnx.ModelProto, contract: Contract, tables: Tables | None) -> None:
    graph = model.graph
    nodes = Nodes("bounds", opset_of(model))
    faults: list[str] = []  # each is a count for the whole batch, or one for each row
    row_axes = _row_axes(contract)

    def clamped(lookup: Lookup) -> str:
        if lookup.is_nested:  # its count could not reach the outputs
            return lookup.index
        is_bad = nodes.outside(lookup.index, lookup.lowest, lookup.highest)
        faults.append(nodes.count(is_bad, row_axes.get(lookup.input or "")))
        return nodes.add("Where", is_bad, nodes.constant(0), lookup.index)

    replace_indices(graph, nodes, tables, clamped)
    if stepped := [rule for rule in size_rules(contract) if rule.sizes.step > 1]:
        faults.append(nodes.count(broken_rules(nodes, contract, stepped)))
    if not faults:
        return
    blanks = {tensor: blank for tensor in contract.outputs if (blank := _blank(tensor)) is not None}
    answers = {tensor.name: f"bounds/answer/{tensor.name}" for tensor in blanks}
    rename(graph, answers)
    count = functools.reduce(functools.partial(nodes.add, "Add"), faults)
    is_bad = nodes.less(nodes.constant(0, np.int32), count)
    for tensor, blank in blanks.items():
        by_row = nodes.add("Reshape", is_bad, nodes.constant([-1] + [1] * (len(tensor.served_shape) - 1)))
        nodes.add("Where", by_row, nodes.constant(blank, tensor.dtype), answers[tensor.name], output=tensor.name)
    graph.node.extend(nodes.take())
    # A broadcast hides an output's shape from ONNX Runtime, which Triton asks for it.
    declared = {value.name: value.type for value in graph.output}
    graph.value_info.extend(onnx.helper.make_value_info(answer, declared[name]) for name, answer in answers.items())


def _row_axes(contract: Contract) -> dict[str, list[int]]:
    """Returns the axes within a row of each input. Nothing unless the outputs have the same rows."""
    if any(tensor.shape[:1] != (BATCH,) for tensor in contract.outputs):
        return {}
    return {
        tensor.name: list(range(1, len(tensor.shape))) for tensor in contract.inputs if tensor.shape[:1] == (BATCH,)
    }


def _blank(tensor: Tensor) -> float | None:
    """Returns a value that is no answer. A bool or a byte has none to spare."""
    if "float" in tensor.dtype:
        return np.nan
    return np.iinfo(tensor.dtype).min if tensor.dtype in ("int32", "int64") else None
