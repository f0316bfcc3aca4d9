"""Makes an ONNX graph fail a request that is outside its contract, before its own nodes run on a size that varies."""

import itertools
from collections.abc import Sequence

import onnx

from triton_builder.core.contract import Contract
from triton_builder.formats.bounds import Place, SizeRule, size_rules
from triton_builder.formats.onnx.lookups import Lookup, replace_indices
from triton_builder.formats.onnx.nodes import Nodes, rename, set_nodes
from triton_builder.sources.checkpoints.onnx_file import opset_of
from triton_builder.verification.traces.observation import Tables


def enforce_bounds(model: onnx.ModelProto, contract: Contract, tables: Tables | None) -> None:
    nodes = Nodes("indices", opset_of(model))

    def checked(lookup: Lookup) -> str:
        count = nodes.count(nodes.outside(lookup.index, lookup.lowest, lookup.highest))
        # Squeeze would hide the index's rank, and ONNX Runtime would then fuse less of all that follows.
        zero = nodes.add("Gather", nodes.fail_unless_zero(count, lookup.message), nodes.constant(0))
        return nodes.add("Add", lookup.index, zero)  # so that the lookup waits for the check

    replace_indices(model.graph, nodes, tables, checked)
    enforce_sizes(model, contract)


def enforce_sizes(model: onnx.ModelProto, contract: Contract) -> None:
    rules = size_rules(contract)
    if not rules:
        return
    graph, nodes = model.graph, Nodes("sizes", opset_of(model))
    broken, passed = broken_rules(nodes, contract, rules), ""
    for index, rule in enumerate(rules):
        passed = nodes.fail_unless_zero(nodes.add("Gather", broken, nodes.constant(index)), rule.message, after=passed)
    # A shape of zeros keeps an input's own and copies nothing. It makes all that read the input wait for the checks.
    # Inputs of one size are left out: up to 1.30, ONNX Runtime fails to fuse this Reshape with one to a fixed shape.
    checked = {}
    for position in sorted({rule.place.input for rule in rules if len(rule.sizes) > 1}):
        value, tensor = graph.input[position], contract.inputs[position]
        zeros = nodes.add("Concat", *[passed] * len(tensor.served_shape), axis=0)
        checked[value.name] = nodes.add("Reshape", value.name, zeros)
        graph.value_info.append(onnx.helper.make_value_info(checked[value.name], value.type))
    rename(graph, checked)
    set_nodes(graph, [*nodes.take(), *graph.node])


def broken_rules(nodes: Nodes, contract: Contract, rules: Sequence[SizeRule]) -> str:
    """Returns a vector with a flag for each rule that the inputs break."""
    shapes = nodes.add("Concat", *(nodes.add("Shape", tensor.name) for tensor in contract.inputs), axis=0)
    starts = [0, *itertools.accumulate(len(tensor.served_shape) for tensor in contract.inputs)]

    def sizes_at(places: Sequence[Place]) -> str:
        return nodes.add("Gather", shapes, nodes.constant([starts[place.input] + place.axis for place in places]))

    sizes = sizes_at([rule.place for rule in rules])
    lowest = nodes.constant([rule.lowest for rule in rules])
    highest = nodes.constant([rule.highest for rule in rules])
    # Rounding down to a step changes no valid size, so one comparison covers the step and the equality.
    expected = sizes_at([rule.same_as for rule in rules])
    if any(rule.sizes.step > 1 for rule in rules):
        step = nodes.constant([rule.sizes.step for rule in rules])
        steps = nodes.add("Div", nodes.add("Sub", expected, lowest), step)
        expected = nodes.add("Add", nodes.add("Mul", steps, step), lowest)
    differs = nodes.add("Not", nodes.add("Equal", sizes, expected))
    return nodes.add("Or", nodes.outside(sizes, lowest, highest), differs)
