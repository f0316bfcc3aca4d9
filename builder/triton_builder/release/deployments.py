"""Lists the deployments to a destination."""

import functools
import os
from collections.abc import Mapping

from triton_builder.core.contract import Frozen
from triton_builder.core.errors import machine_errors
from triton_builder.core.s3_settings import s3_settings
from triton_builder.release.deployment.destination import Destination
from triton_builder.release.deployment.history import Deployment, History
from triton_builder.system.storage.urls import open_remote


class ListedDeployment(Deployment):
    served: bool
    restorable: bool  # none of its files has been pruned or deleted


class DeploymentList(Frozen):
    destination: str
    deployments: list[ListedDeployment]  # the oldest first
    notes: list[str]


@machine_errors()
def deployments(destination: str | os.PathLike[str], *, s3: Mapping[str, object] | None = None) -> DeploymentList:
    """Lists a destination's deployments. It changes nothing and takes no lock."""
    place = Destination(open_remote(os.fspath(destination), s3_settings(s3)))
    place.require_deployed()
    history, live = History.read(place.remote), place.survey(())

    @functools.cache
    def is_whole(name: str, number: int) -> bool:
        return (version := place.find(name, number)) is not None and not place.lost_files(version)

    listed = []
    for deployment in history.deployments:
        restored = history.to_restore(deployment.number).versions.items()
        listed.append(
            ListedDeployment(
                **dict(deployment),
                served=deployment is history.deployments[-1] and not history.fall_back_to,
                restorable=all(is_whole(name, number) for name, number in restored if name in live),
            )
        )
    notes = ["A change is under way, or broke off: deploy or roll back to finish."] if history.fall_back_to else []
    return DeploymentList(destination=str(place.remote), deployments=listed, notes=notes)
