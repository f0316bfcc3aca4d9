"""Splits rows of different lengths into the batches that cost least."""

from collections.abc import Sequence


def groups(lengths: Sequence[int], max_rows: int, call_cost: float, budget: int | None = None) -> list[list[int]]:
    """Returns the rows' indices by batch. A batch costs `call_cost`, plus its longest length for each of its rows.

    Its rows times its longest length stay within `budget`. This is dynamic programming over the rows, sorted by length.
    """
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    # For the n shortest rows: their least cost, and where their last batch starts.
    least_cost, last_start = [0.0], [0]
    for end, index in enumerate(order, 1):
        longest = lengths[index]
        rows = min(max_rows, max(budget // longest, 1)) if budget else max_rows
        starts = range(max(end - rows, 0), end)
        cost, start = min((least_cost[one] + call_cost + (end - one) * longest, one) for one in starts)
        least_cost.append(cost)
        last_start.append(start)
    batches, end = [], len(order)
    while end:
        batches.append(order[last_start[end] : end])
        end = last_start[end]
    return batches[::-1]
