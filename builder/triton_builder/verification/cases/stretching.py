"""Gives a case's values other sizes."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from triton_builder.core.cases import SAMPLE, Array, Arrays, Case, stacked
from triton_builder.core.contract import BATCH
from triton_builder.core.errors import InputError
from triton_builder.sources.reference import ModelReference
from triton_builder.system.large_arrays import has_nan, stored_copy


def stretched_samples(reference: ModelReference, samples: Sequence[Case], like: Case) -> Case | None:
    """Returns a case with the sizes of `like`, whose rows are different samples, each cut or repeated to fit."""
    count = like.sizes.get(BATCH, 1)
    has_rows = all(array.shape[:1] == (count,) for array in like.inputs.values())
    usable = [case for case in samples if _can_fill(case.inputs, like.inputs)]
    if not usable:
        return None
    if not has_rows:
        return with_values_of(reference, usable[0], like)
    row_shapes = {name: (1, *array.shape[1:]) for name, array in like.inputs.items()}
    rows = [
        {name: _tiled(usable[row % len(usable)].inputs[name], shape) for name, shape in row_shapes.items()}
        for row in range(count)
    ]
    return with_values_of(
        reference, Case(like.sizes, stacked(rows), {}, f"{SAMPLE}held out, and cut or repeated to these sizes"), like
    )


def with_values_of(reference: ModelReference, values: Case, like: Case) -> Case | None:
    """Returns a case with the sizes of `like`, and the values cut or repeated to fit. None if the model refuses it."""
    inputs = {}
    for name, template in like.inputs.items():
        array = _tiled(values.inputs[name], template.shape)
        declared = reference.model.inputs[name]
        if any(isinstance(bound, str) for bound in declared.range or ()):  # as for a length, which a size bounds
            array = np.clip(array, *declared.range_at(like.sizes) or ()).astype(array.dtype)
        inputs[name] = stored_copy(np.asarray(array))
    with suppress(InputError):
        outputs = reference.run(inputs, like.sizes)
        if not any(map(has_nan, outputs.values())):
            return Case(like.sizes, inputs, outputs, values.why)
    return None


def _can_fill(inputs: Arrays, templates: Arrays) -> bool:
    return all(inputs[name].size or not template.size for name, template in templates.items())


def _tiled(array: Array, shape: Sequence[int]) -> Array:
    if not shape:
        return array.reshape(())
    if 0 in shape:
        return np.empty(shape, array.dtype)
    for axis, size in enumerate(shape):
        array = array.take(np.arange(size), axis, mode="wrap")
    return array
