"""deployments.json, at the top of a destination: which version of each model every deployment served."""

import json
from typing import Self

from triton_builder.contract import Frozen
from triton_builder.errors import InputError
from triton_builder.storage.remote import Remote

HISTORY = "deployments.json"
FORMAT_VERSION = 1

Versions = dict[str, int]  # by model


class Deployment(Frozen):
    number: int
    versions: Versions
    restores: int | None = None  # the deployment that a rollback went back to


class History(Frozen):
    format_version: int = FORMAT_VERSION
    deployments: list[Deployment] = []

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

    def record(self, remote: Remote, versions: Versions, restores: int | None = None) -> int:
        """Returns the deployment's number. One that changes nothing gets no new one."""
        last = self.deployments[-1] if self.deployments else Deployment(number=0, versions={})
        if last.versions == versions:
            return last.number
        added = Deployment(number=last.number + 1, versions=versions, restores=restores)
        longer = self.model_copy(update={"deployments": [*self.deployments, added]})
        remote.write(HISTORY, longer.model_dump_json(indent=2).encode())
        return added.number

    def to_restore(self, number: int | None, live: Versions) -> Deployment:
        """By default the one before today's, so that a second rollback goes further back and not forth again."""
        known = {deployment.number: deployment for deployment in self.deployments}
        if number is None and known:
            last = self.deployments[-1]
            was_interrupted = any(live.get(name) != version for name, version in last.versions.items())
            number = last.number if was_interrupted else (last.restores or last.number) - 1
        if number not in known:
            wanted = f"deployment {number}" if number else "earlier deployment"
            lines = [
                f"{one.number}: {', '.join(f'{name} {version}' for name, version in one.versions.items())}"
                for one in self.deployments[-10:]
            ]
            raise InputError(f"there is no {wanted} to go back to", "\n  ".join(["There are:", *lines]) * bool(lines))
        return known[known[number].restores or number]
