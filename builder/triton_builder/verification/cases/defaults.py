"""The inputs of requests that leave optional ones out."""

from collections.abc import Iterator

import numpy as np

from triton_builder.core.axes import value_at
from triton_builder.core.cases import Arrays
from triton_builder.core.contract import Sizes
from triton_builder.spec.schema import Model


def with_defaults(model: Model, inputs: Arrays, sizes: Sizes) -> Iterator[tuple[str, Arrays]]:
    """Yields the inputs with each optional one at its default, and then with all of them, and says which."""
    defaults = {name: np.full_like(inputs[name], value_at(value, sizes)) for name, value in model.defaults.items()}
    for name, array in defaults.items():
        yield f"the default of '{name}'", inputs | {name: array}
    if len(defaults) > 1:
        yield "all defaults", inputs | defaults
