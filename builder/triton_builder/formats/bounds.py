"""What an artifact must refuse: a size outside the dims, and an index outside its table.

Triton knows only that an axis varies, so each format builds these rules into its artifact, in its own `bounds.py`.
"""

import itertools
import math
import re
from collections.abc import Collection
from dataclasses import dataclass

from triton_builder.core.axes import dims_in, is_known, size_of
from triton_builder.core.contract import BATCH, Contract, corners

# PyTorch's operators, by their names without the underscore of an in-place form.
ALONG_A_DIM = {"gather", "index_select", "index_add", "index_copy", "index_fill"}  # these take (table, dim, index)
ALONG_A_DIM |= {"scatter", "scatter_add", "scatter_reduce"}
# Whatever the values that go in, only the sizes bound what comes out.
BOUNDED_BY_SIZES = {"size", "sym_size", "numel", "sym_numel", "dim", "len", "device", "dtype"}
BOUNDED_BY_SIZES |= {"argmax", "argmin", "argsort", "nonzero", "multinomial", "bucketize", "searchsorted"}
BOUNDED_BY_SIZES |= {"eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "zeros_like", "ones_like", "empty_like"}
SECOND_IS_AN_INDEX = {"topk", "sort", "max", "min"}

SAMPLED_SIZES = 8  # enough to find the step of a polynomial
# The messages of `size_rules` and `index_message`.
REFUSAL = re.compile(
    r"the size of '[^']+' \(axis \d+ of input '[^']+'\) must "
    r"(be from \d+ to \d+(, in steps of \d+)?|equal axis \d+ of '[^']+')"
    r"|input '[^']+'( or '[^']+')* gives an index outside the model's table( of \d+ entries)?"
)


@dataclass(frozen=True)
class Place:
    input: int  # its position in the contract
    axis: int


@dataclass(frozen=True)
class SizeRule:
    """The size at `place` must be among `sizes`, and equal to that at `same_as`."""

    place: Place
    sizes: range
    same_as: Place
    message: str

    @property
    def lowest(self) -> int:
        return self.sizes[0]

    @property
    def highest(self) -> int:
        return self.sizes[-1]


def size_rules(contract: Contract) -> list[SizeRule]:
    """Returns a rule for each axis of an input that the dims decide."""
    rules = []
    first_places: dict[str, Place] = {}
    for position, tensor in enumerate(contract.inputs):
        for index, axis in tensor.dynamic_axes.items():
            if not is_known(axis, contract.dims):
                continue
            place, sizes = Place(position, index), _sizes_of(axis, contract)
            first = first_places.setdefault(axis, place)
            if first == place:
                steps = f", in steps of {sizes.step}" if sizes.step > 1 else ""
                demand = f"be from {sizes[0]} to {sizes[-1]}{steps}"
            else:
                demand = f"equal axis {first.axis} of '{contract.inputs[first.input].name}'"
            message = f"the size of '{axis}' (axis {index} of input '{tensor.name}') must {demand}"
            rules.append(SizeRule(place, sizes, first, message))
    return rules


def index_message(inputs: Collection[str], length: int | None = None) -> str:
    """Returns the error for an index that is computed from these inputs."""
    names = " or ".join(f"'{name}'" for name in sorted(inputs))
    rows = f" of {length} entries" if length else ""
    return f"input {names} gives an index outside the model's table{rows}"


def refusal_in(error: str) -> str | None:
    """Returns the rule that a request broke, without the runtime's words around it. A traceback may quote others."""
    found = [match[0] for match in REFUSAL.finditer(error)]
    return found[-1] if found else None


def _sizes_of(axis: str, contract: Contract) -> range:
    smallest, _, largest = corners(contract.dims)
    lowest, highest = size_of(axis, smallest), size_of(axis, largest)
    names = set(dims_in(axis))
    if BATCH in names:  # Triton adds the rows of requests up, and sends a sequence's row alone
        return range(min(lowest, 1) if contract.state else lowest, highest + 1)
    if len(names) > 1 or "//" in axis:
        return range(lowest, highest + 1)
    (name,) = names
    first_sizes = itertools.islice(contract.dims[name].sizes, SAMPLED_SIZES)
    step = math.gcd(*(size_of(axis, {name: size}) - lowest for size in first_sizes))
    return range(lowest, highest + 1, step or 1)
