"""Splits rows of different lengths into the batches that cost least."""

from collections.abc import Sequence


def groups(lengths: Sequence[int], max_rows: int, call_cost: float, budget: int | None = None) -> list[list[int]]:
    """Returns the rows' indices by batch. A batch costs `call_cost`, plus its longest length for each of its rows.

    Its rows times its longest length stay within `budget`.
    """
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    best = [(0.0, 0)]  # for the n shortest rows: their least cost, and where their last batch starts
    for end, longest in enumerate((lengths[index] for index in order), 1):
        rows = min(max_rows, max(budget // longest, 1)) if budget else max_rows
        starts = range(max(end - rows, 0), end)
        best.append(min((best[one][0] + call_cost + (end - one) * longest, one) for one in starts))
    found, end = [], len(order)
    while end:
        found.append(order[(start := best[end][1]) : end])
        end = start
    return found[::-1]
