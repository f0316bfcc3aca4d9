"""Classifies the parts of a checkpoint's keys as wrappers, training state or EMA weights."""

import re
from collections.abc import Collection, Iterator, Mapping

from triton_builder.core.errors import InputError

# DDP and AveragedModel, torch.compile, activation checkpointing, FSDP, and Lightning Fabric.
WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module"}
TRAINING_STATE = re.compile(r"(optim|(\w+_)?optimizers?(_\w+)?|lr_schedulers?|(\w+_)?rng_states?|loops|callbacks)\.")
EMA_COUNTERS = {"n_averaged", "num_updates", "decay", "initted", "step", "steps"}
NOT_EMA = re.compile(r"(?<![a-z])(non?|without)[-_]?ema|online")
EMA_WORD = re.compile(r"(?<![A-Za-z])(ema|EMA|Ema|swa)(?![a-z])|(?<=[a-z])(EMA|Ema)(?![a-z])")


def plain(key: str) -> str:
    """Returns a key without its wrappers.

    Dashes count as dots: a buffer's name cannot hold a dot, so EMA copies use dashes.
    """
    return ".".join(part for part in re.split(r"[.-]", key) if part not in WRAPPERS)


def splits(key: str) -> Iterator[tuple[str, str]]:
    """Yields every way to split a key into a prefix and the rest."""
    for end in (0, *(found.end() for found in re.finditer(r"[.-]", key))):
        yield key[:end], key[end:]


def is_training_state(key: str) -> bool:
    return bool(TRAINING_STATE.match(key))


def is_ema(prefix: str, keys: Collection[str]) -> bool:
    """Whether a prefix holds EMA weights, judged by its name or by the counter that AveragedModel keeps beside it."""
    if prefix.startswith("state_dict.") and "averaging_state.n_averaged" in keys:
        return True  # Lightning's WeightAveraging, which moves the regular weights to current_model_state
    if "ema_state_dict.steps" in keys:
        return prefix.startswith("state_dict.")  # MMEngine swaps the two as it saves
    if NOT_EMA.search(prefix.lower()):
        return False
    averaged = (outer for outer, rest in splits(prefix + "module.") if rest.startswith("module."))
    return bool(EMA_WORD.search(prefix)) or any(f"{outer}n_averaged" in keys for outer in averaged)


def ema_prefixes(keys: Collection[str]) -> list[str]:
    """Finds the EMA prefixes without a module. A layer merely called `ema` has no regular copy, so does not count."""
    groups: dict[str, list[str]] = {}
    for key in keys:
        found = next(((prefix, rest) for prefix, rest in splits(key) if is_ema(prefix, keys)), None)
        if found and found[1] not in EMA_COUNTERS and not NOT_EMA.search(key):
            groups.setdefault(found[0], []).append(found[1])
    inside = tuple(groups)
    others = [key for key in keys if not key.startswith(inside) and not is_training_state(key)]
    ends = {plain(rest) for key in others for _, rest in splits(key)}
    return [
        prefix
        for prefix, rests in groups.items()
        if not others or prefix.count(".") <= 1 or all(rest.isdigit() or plain(rest) in ends for rest in rests)
    ]


def renamed(keys: Collection[str], rules: Mapping[str, str]) -> dict[str, str]:
    """Maps each key's new name to the key. A rule replaces whole parts at any position; `*` is any one part."""
    patterns = {
        old: re.compile(r"(?<![^.-])" + "[.-]".join(_part(part) for part in old.split(".")) + r"(?![^.-])")
        for old in sorted(rules, key=len, reverse=True)
    }
    used = set()

    def replace(found: re.Match[str]) -> str:
        old, parts = next((old, match) for old, pattern in patterns.items() if (match := pattern.fullmatch(found[0])))
        used.add(old)
        wild = iter(parts.groups())
        return re.sub(r"\*", lambda _: next(wild), rules[old])

    # In one pass, so that two names can swap.
    any_rule = re.compile("|".join(pattern.pattern for pattern in patterns.values()))
    names: dict[str, str] = {}
    for key in keys:
        if (new := any_rule.sub(replace, key) if rules else key) in names:
            raise InputError(f"'rename' turns both '{names[new]}' and '{key}' into '{new}'")
        names[new] = key
    if idle := [old for old in rules if old not in used]:
        raise InputError(f"'rename': no key has the part '{idle[0]}'", "triton-builder inspect --keys lists them.")
    return names


def _part(part: str) -> str:
    return "([^.-]+)" if part == "*" else re.escape(part)
