"""Keeps deployments.json at the top of a destination, which records the model versions of every deployment."""

import json
from datetime import UTC, datetime
from typing import Self

from triton_builder.core.contract import Frozen
from triton_builder.core.errors import InputError
from triton_builder.core.manifest import HISTORY
from triton_builder.system.storage.remote import Remote

FORMAT_VERSION = 1

Versions = dict[str, int]  # by model


class Deployment(Frozen):
    number: int
    time: datetime
    versions: Versions
    restores: int | None = None  # the deployment that a rollback went back to

    def __str__(self) -> str:
        models = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return f"{self.number} ({self.time:%Y-%m-%d %H:%M %Z}): {models}"


class History(Frozen):
    format_version: int = FORMAT_VERSION
    deployments: list[Deployment] = []
    fall_back_to: int | None = None  # set while a change is unfinished: what a rollback then restores

    @classmethod
    def read(cls, remote: Remote) -> Self:
        if (content := remote.read(HISTORY)) is None:
            return cls()
        try:
            fields = json.loads(content)
            if fields["format_version"] != FORMAT_VERSION:
                raise InputError(f"{remote}/{HISTORY} has format {fields['format_version']}", "Upgrade triton-builder.")
            return cls.model_validate(fields)
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"{remote}/{HISTORY} is damaged", "Restore it, or delete it to start a new one."
            ) from error

    def highest_version(self, name: str) -> int:
        return max((deployment.versions.get(name, 0) for deployment in self.deployments), default=0)

    def begin(self, remote: Remote, restores: int | None = None) -> None:
        """Marks a change as started. If it is interrupted, `rollback` undoes a deployment or finishes a rollback."""
        if self.deployments:
            self._write(remote, self.deployments, restores or self.deployments[-1].number)

    def record(self, remote: Remote, versions: Versions, restores: int | None = None) -> int:
        """Records a deployment and returns its number.

        One that changes nothing, and rolls back no further, keeps the last number.
        """
        now = datetime.now(UTC).replace(microsecond=0)
        last = self.deployments[-1] if self.deployments else Deployment(number=0, time=now, versions={})
        is_same = last.versions == versions and restores in (None, last.restores or last.number)
        added = [] if is_same else [Deployment(number=last.number + 1, time=now, versions=versions, restores=restores)]
        self._write(remote, [*self.deployments, *added], None)
        return last.number + len(added)

    def _write(self, remote: Remote, deployments: list[Deployment], fall_back_to: int | None) -> None:
        history = History(deployments=deployments, fall_back_to=fall_back_to)
        remote.write(HISTORY, history.model_dump_json(indent=2).encode())

    def reachable(self, steps: int) -> list[Deployment]:
        """Returns the current deployment, and those that `steps` rollbacks in a row would restore."""
        known = {deployment.number: deployment for deployment in self.deployments}
        found = self.deployments[-1:]
        number = self._previous()
        while number in known and len(found) <= steps:
            found.append(known[known[number].restores or number])
            number = found[-1].number - 1
        return found

    def _previous(self) -> int | None:
        if not self.deployments:
            return None
        last = self.deployments[-1]
        return self.fall_back_to or (last.restores or last.number) - 1

    def to_restore(self, number: int | None) -> Deployment:
        """Returns the deployment that a rollback restores.

        The default is the one before the current one, so that a second rollback goes further back.
        """
        known = {deployment.number: deployment for deployment in self.deployments}
        number = self._previous() if number is None else number
        if number not in known:
            wanted = f"deployment {number}" if number else "earlier deployment"
            lines = [str(deployment) for deployment in self.deployments[-10:]]
            fix = "\n  ".join(["Choose one with --to NUMBER. The newest is last:", *lines]) if lines else ""
            raise InputError(f"there is no {wanted} to go back to", fix)
        return known[known[number].restores or number]
