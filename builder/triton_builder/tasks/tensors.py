"""Declares a task's tensors, and fills them with rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from triton_builder.core.cases import Arrays, as_bytes
from triton_builder.core.contract import BATCH, Contract, Dim, Tensor
from triton_builder.tasks.runtime.interfaces import Row
from triton_builder.tasks.runtime.rows import MAX_ROWS


def columns(dtype: Any, *names: str, **keys: bool) -> list[Tensor]:
    """Returns tensors with one value in each row."""
    return [Tensor(name=name, dtype=dtype, shape=(BATCH, 1), **keys) for name in names]


def contract_of(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Contract:
    return Contract(dims={BATCH: Dim(min=1, opt=1, max=MAX_ROWS)}, inputs=tuple(inputs), outputs=tuple(outputs))


def one_row(values: Row, tensors: Sequence[Tensor]) -> Arrays:
    """Returns a request or an answer with these values."""
    dtypes = {tensor.name: tensor.dtype for tensor in tensors}
    return {
        name: as_bytes([[value]]) if dtypes[name] == "string" else np.asarray(value, dtypes[name]).reshape(1, -1)
        for name, value in values.items()
    }
