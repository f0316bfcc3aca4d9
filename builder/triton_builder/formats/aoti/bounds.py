"""Makes a package fail a request that is outside its contract, before a kernel runs on it."""

import json
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch.fx import Node

from triton_builder.core.contract import Contract
from triton_builder.formats.bounds import ALONG_A_DIM, BOUNDED_BY_SIZES, SECOND_IS_AN_INDEX, index_message, size_rules

aten = torch.ops.aten

# The entry point calls Inductor's own check of the inputs. The macro puts ours before that.
SIZE_CHECKS = """
static void check_dims(AtenTensorHandle* inputs) {{
    auto size = [inputs](int input, int axis) {{
        int64_t found;
        AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_size(inputs[input], axis, &found));
        return found;
    }};
    {checks}
}}
#define __check_inputs_outputs(inputs, outputs) (check_dims(inputs), __check_inputs_outputs(inputs, outputs))
"""


@contextmanager
def compiling_size_checks(contract: Contract) -> Iterator[None]:
    """Adds the checks to the C++ code. In the graph they would be dropped, since the dims prove them true."""
    checks = []
    for rule in size_rules(contract):
        size, other = (f"size({place.input}, {place.axis})" for place in (rule.place, rule.same_as))
        is_outside = f"{size} < {rule.lowest} || {size} > {rule.highest}"
        is_off_step = f"({size} - {rule.lowest}) % {rule.sizes.step}"
        refusal = f"throw std::runtime_error({json.dumps(rule.message)});"
        checks.append(f"if ({is_outside} || {is_off_step} || {size} != {other}) {refusal}")
    write_own_checks = CppWrapperCpu.generate_input_output_runtime_checks

    def write_checks(wrapper: CppWrapperCpu) -> None:
        write_own_checks(wrapper)
        wrapper.prefix.splice(SIZE_CHECKS.format(checks="\n    ".join(checks)))

    with mock.patch.object(CppWrapperCpu, "generate_input_output_runtime_checks", write_checks):
        yield


def check_indices(program: torch.export.ExportedProgram, contract: Contract) -> None:
    """Adds an assertion before each node that looks a request's values up in a table."""
    graph = program.graph
    names = dict(zip(program.graph_signature.user_inputs, (tensor.name for tensor in contract.inputs), strict=True))
    sources: dict[Node, frozenset[str]] = {}  # the inputs whose values each node follows
    for node in list(graph.nodes):
        followed = frozenset().union(*(sources[operand] for operand in node.all_input_nodes))
        if node.name in names:
            followed = frozenset([names[node.name]])
        for index, table, axis, counts_from_end in list(_lookups(node)):
            if sources[index] and index.meta["val"].dtype in (torch.int32, torch.int64):
                with graph.inserting_before(node):
                    length = table if isinstance(table, int) else graph.call_function(aten.sym_size.int, (table, axis))
                    checked = _checked(graph, index, length, index_message(sources[index]), wraps=counts_from_end)
                node.replace_input_with(index, checked)
        sources[node] = frozenset() if _is_bounded_by_sizes(node) else followed
    program.graph_module.recompile()


def _checked(graph: torch.fx.Graph, index: Node, length: Node | int, message: str, *, wraps: bool) -> Node:
    """Returns the index with bad entries replaced, since Inductor may run the lookup before the assertion."""

    def call(function: Any, *arguments: Any, **options: Any) -> Node:
        return graph.call_function(function, arguments, options)

    lowest = call(operator.neg, length) if wraps else 0
    is_valid = call(aten.logical_and.default, call(aten.ge.Scalar, index, lowest), call(aten.lt.Scalar, index, length))
    # An assertion that fails on a GPU would end all work on it.
    on_host = call(aten._to_copy.default, call(aten.all.default, is_valid), device=torch.device("cpu"))
    call(aten._assert_async.msg, on_host, message)
    return call(aten.mul.Tensor, index, is_valid)


def _lookups(node: Node) -> Iterator[tuple[Node, Any, Any, bool]]:
    """Yields each index of a node with its table or length, the axis, and whether it may count from the end."""
    name, operands = _operator(node), list[Any](node.args)
    if name in ("embedding", "embedding_bag"):
        yield operands[1], operands[0], 0, False
    elif name in ALONG_A_DIM:
        yield operands[2], operands[0], operands[1], name == "index_fill"
    elif name == "one_hot" and operands[1:] and isinstance(operands[1], int):
        yield operands[0], operands[1], 0, False
    elif name in ("index", "index_put"):
        axis = 0
        for index in operands[1]:
            is_mask = index is not None and index.meta["val"].dtype in (torch.bool, torch.uint8)
            if index is not None:
                yield index, operands[0], axis, True
            axis += index.meta["val"].dim() if is_mask else 1


def _is_bounded_by_sizes(node: Node) -> bool:
    if node.target is operator.getitem:
        return bool(node.args[1] == 1) and _operator(node.all_input_nodes[0]) in SECOND_IS_AN_INDEX
    return _operator(node) in BOUNDED_BY_SIZES


def _operator(node: Node) -> str:
    """Returns the name of an ATen operator, the same for its in-place form."""
    return str(node.target._opname).removesuffix("_") if isinstance(node.target, torch._ops.OpOverload) else ""
