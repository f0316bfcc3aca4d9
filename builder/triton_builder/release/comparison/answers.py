"""Measures how far two sets of answers to the same requests are apart."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from triton_builder.core.cases import OPEN_END, Array, Arrays, Case
from triton_builder.core.manifest import Manifest
from triton_builder.release.comparison.results import MovedRequest, OutputChange
from triton_builder.verification.judging import Mismatch
from triton_builder.verification.measures.whole import FEW_ELEMENTS, least_cosine, relative_error, usual_scales
from triton_builder.verification.served import compare_served

MOVED_MOST = 3
EMBEDDING = re.compile(r"embed(ding)?s?$|pooler_output", re.IGNORECASE)


@dataclass(frozen=True)
class Pair:
    request: str  # says which it is
    old: Arrays
    new: Arrays


def is_embedding(output: str) -> bool:
    return bool(EMBEDDING.search(output))


def measured(pairs: Sequence[Pair], manifest: Manifest) -> tuple[list[OutputChange], list[MovedRequest]]:
    """The verdict is the one that a server's answers get from `validate`, at this manifest's tolerance."""
    names = dict.fromkeys(name for pair in pairs for name in pair.old if name in pair.new)
    outputs, moved = [], []
    for name in [name for name in names if name not in manifest.random_outputs]:
        both = [pair for pair in pairs if name in pair.old and name in pair.new]
        scale = usual_scales([Case({}, {}, {name: pair.old[name]}) for pair in both]).get(name, 0)
        scale = manifest.scales.get(name, scale)
        judged = manifest.model_copy(update={"scales": manifest.scales | {name: scale}})
        failing = [pair for pair in both if not _holds(pair, name, judged)]
        outputs.append(OutputChange(name=name, is_within_tolerance=not failing, **_measures(name, both, scale)))
        moved += [(*_movement(pair.old[name], pair.new[name], scale), pair.request, name) for pair in failing]
    furthest = sorted(moved, key=lambda one: -one[0])[:MOVED_MOST]
    return outputs, [MovedRequest(request=request, output=name, change=change) for _, change, request, name in furthest]


def _holds(pair: Pair, name: str, manifest: Manifest) -> bool:
    old, new = pair.old[name], pair.new[name]
    if old.dtype.kind == "f" and old.shape == new.shape and np.array_equal(old, new, equal_nan=True):
        return True
    try:
        compare_served({name: new}, {name: old}, manifest)
    except Mismatch:
        return False
    return True


def _measures(name: str, pairs: Sequence[Pair], scale: float) -> dict[str, Any]:
    olds, news = [pair.old[name] for pair in pairs], [pair.new[name] for pair in pairs]
    fields: dict[str, Any] = {"rows": sum(map(len, olds))}
    if unlike := [
        (old, new) for old, new in zip(olds, news, strict=True) if (old.shape, old.dtype) != (new.shape, new.dtype)
    ]:
        return fields | {"problem": _movement(*unlike[0], scale)[1]}
    both = list(zip(olds, news, strict=True))
    if olds[0].dtype.kind == "O":
        texts = [(_text(one), _text(other)) for old, new in both for one, other in zip(old.flat, new.flat, strict=True)]
        changed = sum(one != other for one, other in texts)
        if name == "label":
            return fields | {"flipped": changed}
        words = sum(len(one.split()) for one, _ in texts)
        errors = sum(word_errors(one.split(), other.split()) for one, other in texts if one != other)
        return {"rows": len(texts), "changed_texts": changed, "word_error_rate": errors / max(words, 1)}
    error = max(_movement(old, new, scale)[0] for old, new in both)
    fields |= {"error": error} if math.isfinite(error) else {"problem": "NaN or infinite values differ"}
    if olds[0].dtype.kind != "f":
        return fields
    if all(old.size == len(old) for old in olds):
        old_ranks, new_ranks = (
            np.argsort(np.argsort(np.concatenate(side).ravel(), kind="stable")) for side in (olds, news)
        )
        return fields | {"changed_ranks": int((old_ranks != new_ranks).sum())}
    if math.isfinite(error):
        fields["cosine"] = min(least_cosine(new, old) for old, new in both)
    if olds[0].ndim == 2 and not is_embedding(name) and all(old.shape[1] for old in olds):
        fields["flipped"] = sum(int((old.argmax(-1) != new.argmax(-1)).sum()) for old, new in both)
    return fields


def _movement(old: Array, new: Array, scale: float) -> tuple[float, str]:
    """Returns how far one answer has moved, and that in words."""
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return math.inf, f"it was {old.dtype} {list(old.shape)}, and is {new.dtype} {list(new.shape)}"
    if old.dtype.kind == "O":
        texts = [(_text(one), _text(other)) for one, other in zip(old.flat, new.flat, strict=True)]
        was, now = next(((one, other) for one, other in texts if one != other), ("", ""))
        return word_errors(was.split(), now.split()) / max(len(was.split()), 1), f"{was!r:.120} became {now!r:.120}"
    if old.dtype.kind != "f":
        share = float(np.mean(old != new)) if old.size else 0
        return share, f"{share:.1%} of its elements differ"
    is_same = np.array_equal(old, new, equal_nan=True)
    error = 0 if is_same else relative_error(new, old, scale if old.size < FEW_ELEMENTS else 0)
    return error, f"an error of {error:.2g}"


def _text(content: bytes) -> str:
    return content.removesuffix(OPEN_END).decode(errors="replace")


def word_errors(expected: Sequence[str], got: Sequence[str]) -> int:
    """Returns the fewest words to substitute, insert and delete."""
    columns = np.arange(len(got) + 1)
    words, distances = np.array(got, object), columns
    for row, word in enumerate(expected, 1):
        without_insertions = np.minimum(distances[1:] + 1, distances[:-1] + (words != word))
        distances = np.minimum.accumulate(np.concatenate([[row], without_insertions]) - columns) + columns
    return int(distances[-1])
