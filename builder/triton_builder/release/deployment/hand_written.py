"""Takes over a model that was put at a destination by hand. Its versions stay, and a rollback returns to them."""

from collections.abc import Collection

from tritonclient.grpc import model_config_pb2 as pb

from triton_builder.core.errors import InputError
from triton_builder.core.manifest import Manifest
from triton_builder.serving.hand_written.described import described
from triton_builder.serving.hand_written.folder import CONFIG, parse_config, platform_of, served_among, version_numbers
from triton_builder.system.storage.remote import Remote


def as_served_now(remote: Remote, name: str, content: bytes) -> tuple[pb.ModelConfig, Manifest]:
    """Returns its config, naming the versions that it serves now, and a manifest for them."""
    config = _parsed(remote, name, content)
    versions = served_among(version_numbers(remote.names(name)), config)
    if not versions and config.HasField("ensemble_scheduling"):  # an object store drops its empty folder
        versions = [1]
    if not (versions and platform_of(config)):
        raise InputError(
            f"{remote}/{name} cannot be taken over, since it has no version folder, or no config that names a back end",
            "triton-builder lint says what is wrong with a repository.",
        )
    config.name = name
    config.ClearField("version_policy")
    config.version_policy.specific.versions.extend(versions)
    return config, described(name, config, platform_of(config), versions[-1])


def require_unpinned(remote: Remote, taken: Collection[str], others: Collection[str]) -> None:
    """An ensemble that stays hand-written would lose a version that it names."""
    for name in others:
        content = remote.read(f"{name}/{CONFIG}") or b""
        if b"ensemble_scheduling" not in content:
            continue
        config = _parsed(remote, name, content)
        for step in config.ensemble_scheduling.step:
            if step.model_name in taken and step.model_version > 0:
                raise InputError(
                    f"the ensemble {name} needs version {step.model_version} of {step.model_name} to stay loaded",
                    "Put that ensemble in the spec too, or write model_version: -1 in its config.",
                )


def _parsed(remote: Remote, name: str, content: bytes) -> pb.ModelConfig:
    return parse_config(content.decode("utf-8-sig", errors="replace"), f"{remote}/{name}/{CONFIG}")
