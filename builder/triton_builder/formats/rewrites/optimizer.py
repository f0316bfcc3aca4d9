"""Corrects the optimizer that the dynamo exporter runs on its graph."""

import functools


@functools.cache
def keep_small_constants() -> None:
    """It drops `x + 0` and `x * 1`, and takes 1e-8 for zero, so `log(x + 1e-9)` would lose its epsilon.

    The optimizer runs after the model has, so the correction stays for the rest of the process.
    """
    from onnxscript.rewriter import pattern
    from onnxscript.rewriter.rules.common import _no_op

    for rule in _no_op.rules:
        for node in rule._target_pattern:
            for operand in node.inputs:
                if isinstance(operand, pattern.Constant):
                    operand._rel_tol = operand._abs_tol = 0.0
