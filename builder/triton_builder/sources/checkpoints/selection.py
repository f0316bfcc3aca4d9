"""Finds a module's weights among a checkpoint's keys: under which prefix, and whether regular or EMA."""

import collections
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

from triton_builder.core.errors import InputError, abridge, suggest
from triton_builder.sources.checkpoints.keys import ema_prefixes, is_ema, plain, splits

INSPECT = "triton-builder inspect shows its prefixes."


@dataclass
class Copy:
    """One set of the module's weights in the checkpoint."""

    prefix: str
    is_ema: bool
    keys: dict[str, str] = field(default_factory=dict)  # maps the module's keys to the checkpoint's

    def __str__(self) -> str:
        return f"'{self.prefix}'" if self.prefix else "'' (no prefix)"


@dataclass(frozen=True)
class Selection:
    chosen: Copy
    base: Copy | None  # the regular weights, for what an EMA does not cover
    others: list[Copy]  # that the module could have taken as well


def select(
    stored: Collection[str], wanted: Collection[str], weights: Literal["ema", "regular"] | None, prefix: str | None
) -> Selection:
    copies = _copies(stored, wanted)
    regular = _fullest([copy for copy in copies if not copy.is_ema])
    # A layer that is itself called `ema` is a part of the regular weights.
    claimed = {key for copy in regular for key in copy.keys.values()}
    ema = _fullest([copy for copy in copies if copy.is_ema and claimed.isdisjoint(copy.keys.values())])
    if ema and regular and len(regular[0].keys) < len(ema[0].keys):
        regular = []  # a stray key or two, not a set of weights
    others = [*regular, *ema]
    if prefix is not None:
        named = _named(copies, prefix, stored)
        if len(regular) > 1:  # the EMA may be another network's
            ema = [copy for copy in ema if plain(named.prefix).rstrip(".").rpartition(".")[2] in copy.prefix]
        regular, ema = (regular, [named]) if named.is_ema else ([named], ema if weights == "ema" else [])
    if weights == "ema" and not ema:
        found = ema_prefixes(stored)
        why = f"the EMA under {abridge(map(repr, found))} does not go with these weights" if found else "it has no EMA"
        raise InputError(f"'weights' is ema, but {why}", f"Remove 'weights', or use 'prefix' or 'rename'. {INSPECT}")
    if weights == "regular" and ema and (not regular or prefix is not None):
        raise InputError(f"'weights' is regular, but the weights under {ema[0]} are an EMA", "Remove 'weights'.")
    if ema and weights != "regular":
        chosen = _only(ema)
        lacks = regular and regular[0].keys.keys() - chosen.keys.keys()
        return Selection(chosen, _only(regular) if lacks else None, others)
    return Selection(_only(regular) if regular else Copy("", is_ema=False), None, others)


def _copies(stored: Collection[str], wanted: Collection[str]) -> list[Copy]:
    spellings = collections.defaultdict(list)
    for key in wanted:
        spellings[plain(key)].append(key)
    copies: dict[str, Copy] = {}
    for key in stored:
        for prefix, rest in splits(key):
            fitting = [rest] if rest in wanted else spellings.get(plain(rest), [])
            if len(fitting) == 1:
                copy = copies.get(prefix) or copies.setdefault(prefix, Copy(prefix, is_ema(prefix, stored)))
                # If two keys fit, the other is left over, and loading refuses it.
                if rest in wanted or fitting[0] not in copy.keys:
                    copy.keys[fitting[0]] = key
    return list(copies.values())


def _fullest(copies: Sequence[Copy]) -> list[Copy]:
    """Returns the distinct copies with the most keys.

    Prefixes that differ by a wrapper lead to the same keys. The shortest is kept, since it covers the most keys beside
    them.
    """
    most = max((len(copy.keys) for copy in copies), default=0)
    distinct: dict[frozenset[tuple[str, str]], Copy] = {}
    for copy in sorted(copies, key=lambda copy: len(copy.prefix)):
        if len(copy.keys) == most:
            distinct.setdefault(frozenset(copy.keys.items()), copy)
    return list(distinct.values())


def _named(copies: Sequence[Copy], prefix: str, stored: Collection[str]) -> Copy:
    """Returns the copy under a prefix, which may be given in full or without its enclosing dicts."""
    prefix += "" if prefix[-1:] in ("", ".", "-") else "."
    found = [copy for copy in copies if copy.prefix == prefix]
    found = found or _fullest([copy for copy in copies if prefix and copy.prefix.endswith(f".{prefix}")])
    if found:
        return _only(found)
    if any(key.startswith(prefix) for key in stored):
        return Copy(prefix, is_ema(prefix, stored))
    hint = suggest(prefix, [copy.prefix for copy in _fullest(copies)], limit=8) if copies else "nor does any key fit"
    raise InputError(f"no key has the prefix '{prefix}'; {hint}", INSPECT)


def _only(copies: Sequence[Copy]) -> Copy:
    if len(copies) > 1:
        raise InputError(
            f"the module's keys stand under several prefixes: {abridge(map(str, copies))}",
            "Say which to take with 'prefix' on the source.",
        )
    return copies[0]
