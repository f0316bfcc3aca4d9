"""Judges a server's answers. The original is not at hand there, so each output is judged as a whole."""

from collections.abc import Collection

import numpy as np

from triton_builder.core.cases import Array, Arrays
from triton_builder.core.manifest import Manifest
from triton_builder.verification.judging import Standard, compare

USUAL_LOGIT = 3


def server_leeway(own: float | None, needs: Collection[Manifest]) -> float | None:
    """Returns the error that a server may show where that is not the tolerance. The leeways of called models add up."""
    if not any(need.leeway for need in needs):
        return own
    return max(own or 0, sum(need.leeway or need.tolerance for need in needs))


def compare_served(got: Arrays, expected: Arrays, manifest: Manifest) -> float:
    """Returns the largest error of a server's answer, or raises Mismatch."""
    limit, scales = max(manifest.tolerance, manifest.leeway or 0), manifest.scales
    if manifest.leeway:  # it was measured on logits, whose error a probability amplifies
        got, expected = _as_logits(got, manifest.probabilities), _as_logits(expected, manifest.probabilities)
        scales = scales | dict.fromkeys(manifest.probabilities, USUAL_LOGIT)
        if manifest.task and {"label", "scores"} <= expected.keys() & got.keys():
            got = got | {"label": _settled_labels(got["label"], expected, limit)}
    by_norm = [measure.output for measure in manifest.measures if measure.kind == "norm_error"]
    standard = Standard(
        limit, scales, by_norm=by_norm, random=manifest.random_outputs, json=manifest.contract.json_outputs
    )
    errors = compare(got, expected, standard)
    return max(errors.values(), default=0)


def _as_logits(outputs: Arrays, names: Collection[str]) -> Arrays:
    return {name: np.log(np.maximum(array, 1e-30)) if name in names else array for name, array in outputs.items()}


def _settled_labels(labels: Array, expected: Arrays, limit: float) -> Array:
    """Returns the labels, with the expected one in each row where an error within the limit could swap the best two."""
    if labels.shape != expected["label"].shape:
        return labels
    gaps = np.diff(np.sort(expected["scores"], -1)[:, -2:])
    is_tie = (gaps <= 2 * limit * USUAL_LOGIT).any(-1, keepdims=True)
    return np.where(is_tie, expected["label"], labels)
