"""Switches a destination from one set of versions to another, so that every request meanwhile gets a right answer."""

import logging
import time
from collections.abc import Iterator, Mapping

from triton_builder.core.errors import InputError
from triton_builder.core.manifest import Manifest
from triton_builder.release.comparison.contracts import changed_defaults, losses
from triton_builder.release.deployment.destination import Destination, Live

log = logging.getLogger(__name__)

# Triton notices a change by the newest time among a model's files, and S3's times are whole seconds.
CLOCK_TICK = 1.1


def pinned_versions(live: Mapping[str, Live], name: str) -> set[int]:
    """Returns the versions that served ensembles and tasks call. They stay loaded, for the requests under way."""
    return {model.pins[name] for model in live.values() if name in model.pins}


def require_seamless(live: Mapping[str, Live], coming: Mapping[str, Manifest], *, force: bool) -> list[str]:
    """Refuses a switch that would fail some requests, or with `force` returns notes about it.

    A switch that would leave an ensemble or a task broken is refused even with `force`.
    """
    faults = list(_faults(live, coming))
    for name, manifest in coming.items():
        left = [other for other, model in live.items() if name in model.pins and other not in coming]
        if left and not _share_a_config(live[name].manifest, manifest):
            raise InputError(
                f"the deployed {left[0]} needs {name} as it is now, and is not being replaced",
                "Deploy it too, or delete its folder to retire it.",
            )
    if faults and not force:
        raise InputError(faults[0], "If that is acceptable, pass --force.")
    return [f"{fault}." for fault in faults]


def switch(
    destination: Destination, live: Mapping[str, Live], coming: Mapping[str, Manifest], versions: Mapping[str, int]
) -> None:
    """Writes each changed model's config, after those of the models that it needs."""
    configs = []
    for name, manifest in sorted(coming.items(), key=lambda item: _depth(item[0], coming)):
        old = live.get(name)
        if old is None or old.version != versions[name] or any(versions[step] != pin for step, pin in old.pins.items()):
            beside = pinned_versions(live, name) if old and _share_a_config(old.manifest, manifest) else set()
            configs.append(destination.config_for(name, versions, beside))
    if configs:
        time.sleep(CLOCK_TICK)
    for config in configs:
        log.info("%s: switching to version %d", config.name, versions[config.name])
        destination.serve(config)


def _depth(name: str, manifests: Mapping[str, Manifest]) -> int:
    if manifests[name].hand_written and manifests[name].steps:
        return 0  # first, since the built ensemble that it replaces pins versions that are about to be unloaded
    return 1 + max((_depth(need, manifests) for need in manifests[name].needs if need in manifests), default=0)


def _faults(live: Mapping[str, Live], coming: Mapping[str, Manifest]) -> Iterator[str]:
    for name, new in coming.items():
        if (old := live[name].manifest if name in live else None) is None:
            continue
        if loss := next(losses(old, new), None):
            yield f"{name}: {loss}, so some requests will fail"
        elif change := next(changed_defaults(old, new), None):
            yield f"{name}: {change}, so requests that leave it out will get other answers"
        elif old.takes_sequences and old.fingerprint != new.fingerprint:
            yield f"{name}: its live sequences end with the served version, so some requests will fail"
        elif pinned_versions(live, name) and not _share_a_config(old, new) and not new.hand_written:
            caller = next(other for other, model in live.items() if name in model.pins)
            yield f"{name}'s two versions cannot be loaded together, so {caller} will fail for a moment"


def _share_a_config(old: Manifest, new: Manifest) -> bool:
    """Whether both versions can be loaded together. All loaded versions share one config and one warm-up."""
    keys = ("hand_written", "platform", "contract", "max_batch_size", "python_config")
    one, other = ([(plan.file, plan.profiles) for plan in model.plans] for model in (old, new))
    return one == other and all(getattr(old, key) == getattr(new, key) for key in keys)
