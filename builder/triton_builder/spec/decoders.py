"""Reads what a decoder with a key-value cache can take from its spec."""

from dataclasses import dataclass

from triton_builder.core.axes import shape_at
from triton_builder.core.contract import BATCH, corners
from triton_builder.core.errors import InputError
from triton_builder.spec.project import Project

RANKS = {"input_ids": 2, "past": 4, "recent": 4}


@dataclass(frozen=True)
class Limits:
    batch: int
    tokens: int  # in one step
    recent: int
    context: int  # the positions of a whole text
    heads: int
    width: int
    takes_padding: bool


def limits_of(project: Project, name: str) -> Limits:
    inputs, (smallest, _, largest) = project.spec.models[name].inputs, corners(project.dims(name))
    fix = "triton-builder init declares a decoder's inputs."
    for key, rank in RANKS.items():
        shape = inputs[key].shape if key in inputs else None
        if not shape or len(shape) != rank or shape[0] != BATCH:
            raise InputError(f"a decoder with a cache takes '{key}', with {rank} axes and '{BATCH}' first", fix)
    if "padding" in inputs and inputs["padding"].shape != [BATCH, 1]:
        raise InputError(f"a decoder's 'padding' has the shape [{BATCH}, 1]", fix)
    least, (ids, past, recent) = (
        [shape_at(inputs[key].shape or (), one) for key in RANKS] for one in (smallest, largest)
    )
    if [least[0], least[1][2], least[2][2]] != [[1, 1], 0, 0]:
        raise InputError("a decoder's batch and tokens must start at 1, and both parts of its cache at 0", fix)
    return Limits(ids[0], ids[1], recent[2], past[2] + 1, past[1], past[3], "padding" in inputs)
