"""Says how a deployment changes a model's answers, from the cases that were recorded with each version."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from triton_builder.core.cases import Case
from triton_builder.core.errors import InputError
from triton_builder.core.manifest import Manifest
from triton_builder.release.comparison.answers import Pair, is_embedding, measured
from triton_builder.release.comparison.results import OutputChange
from triton_builder.release.deployment.destination import Destination, Live
from triton_builder.system.cache.store import CASES, Cache, cache_folder
from triton_builder.system.case_files import read_cases

LEAST_COSINE = 0.99  # as for a model in 8 bits, whose vectors may share an index with the original's


def changed_answers(destination: Destination, old: Live, new: Manifest, folder: Path) -> list[OutputChange]:
    """Returns nothing if the two versions have recorded no request in common. It runs no model."""
    with Cache(cache_folder()).scratch() as scratch:
        has_cases = destination.download_cases(new.name, old.version, scratch / CASES)
        before = read_cases(scratch / CASES) if has_cases else []
    after = read_cases(folder / CASES) if CASES in new.files else []
    pairs = [Pair("", one.outputs, other.outputs) for one in before for other in after if _ask_the_same(one, other)]
    return measured(pairs, new)[0]


def _ask_the_same(one: Case, other: Case) -> bool:
    if one.step or other.step or one.inputs.keys() != other.inputs.keys():
        return False
    return all(np.array_equal(array, other.inputs[name]) for name, array in one.inputs.items())


def why_embeddings_move(old: Manifest, new: Manifest, changes: Sequence[OutputChange]) -> str | None:
    """Vectors that a client has stored are of no use beside another model's, and nothing would tell it so."""
    by_name = {change.name: change for change in changes}
    for name in [tensor.name for tensor in new.contract.outputs if is_embedding(tensor.name)]:
        change = by_name.get(name)
        if change is None and old.hand_written:
            return f"{new.name} is hand-written and has no recorded request, so only diff can show that '{name}' stays"
        if change is None and not _have_the_same_weights(old, new):
            return f"{new.name} may have other weights, and no recorded request shows that '{name}' stays the same"
        if change and (change.problem or (change.cosine is not None and change.cosine < LEAST_COSINE)):
            return f"{new.name}'s vectors would not match the served ones ({change})"
    return None


def require_same_embeddings(reasons: Sequence[str], *, force: bool) -> list[str]:
    """Raises, or with `force` returns notes."""
    if reasons and not force:
        raise InputError(
            reasons[0],
            "triton-builder diff compares the two on Triton. If they match, pass --force. If not, stored vectors "
            "must be made anew: deploy it under another name, and move the clients.",
        )
    return [f"{reason}." for reason in reasons]


def _have_the_same_weights(old: Manifest, new: Manifest) -> bool:
    """Nothing identifies those that a factory or a live module brings by itself."""
    return all(one.sha256 or one.hub for one in new.weights) and _weights(old) == _weights(new)


def _weights(manifest: Manifest) -> list[object]:
    return [(one.sha256, one.hub, one.kind, one.prefix, one.factory, one.adapter) for one in manifest.weights]
