"""A reason why a native back end would refuse a model, or answer wrongly. `lint` reports all of them."""

from typing import NamedTuple


class Mismatch(NamedTuple):
    problem: str
    fix: str
    near: tuple[str, ...]  # words that lead to its line in the config
