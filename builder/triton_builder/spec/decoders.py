"""Reads what a decoder with a key-value cache can take from its spec."""

from dataclasses import dataclass

from triton_builder.core.axes import shape_at
from triton_builder.core.contract import BATCH, corners
from triton_builder.core.errors import InputError
from triton_builder.spec.project import Project

RANKS = {"input_ids": 2, "past": 4, "recent": 4}
MOST_CHECKED_STEPS = 256


@dataclass(frozen=True)
class Limits:
    batch: int
    tokens: int  # in one step
    recent: int
    context: int  # the positions of a whole text
    budget: int  # the most rows times their positions
    heads: int
    width: int
    state: int  # the size of a row's recurrent state, or 0 if it has none
    takes_padding: bool

    @property
    def longest_checked(self) -> int:
        """The tokens of a long prompt: the whole context, unless that would take too many steps."""
        return min(self.context, MOST_CHECKED_STEPS * self.tokens)


def limits_of(project: Project, name: str) -> Limits:
    inputs, dims = project.spec.models[name].inputs, project.dims(name)
    smallest, _, largest = corners(dims)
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
    context = past[2] + 1
    length = dims.get(str(project.spec.models[name].batch_first_shape("past")[2]))
    return Limits(
        batch=ids[0],
        tokens=ids[1],
        recent=recent[2],
        context=context,
        budget=(length and length.budget) or ids[0] * context,
        heads=past[1],
        width=past[3],
        state=inputs["state"].shape_at(largest)[-1] if "state" in inputs else 0,
        takes_padding="padding" in inputs,
    )
