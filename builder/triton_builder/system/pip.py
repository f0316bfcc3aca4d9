"""Has pip fetch single wheels into the cache, from whichever index the user has configured."""

import logging
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from triton_builder.core.errors import MachineError
from triton_builder.system.network import FETCH_FIRST, is_offline, offline_variables
from triton_builder.system.processes import supervised

log = logging.getLogger(__name__)


def download_wheel(requirement: str, folder: Path) -> Path:
    """`folder` must be empty."""
    _run_pip(["download", "--dest=."], requirement, folder)
    return next(folder.glob("*.whl"))


def install_apart(requirement: str, folder: Path) -> Path:
    """Installs one package into a folder of its own, unless it is there. The environment stays as it is."""
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        _run_pip(["install", "--target=package"], requirement, Path(scratch))
        with suppress(OSError):  # another process was quicker
            Path(scratch, "package").rename(folder)
    return folder


def _run_pip(arguments: list[str], requirement: str, folder: Path) -> None:
    if not is_offline():
        log.info("downloading %s into the cache", requirement)
    command = [sys.executable, "-m", "pip", *arguments, "--no-deps", "--only-binary=:all:", requirement]
    # The user's constraints are for their own environment.
    environment = os.environ | offline_variables() | {"PIP_CONSTRAINT": os.devnull}
    with supervised(command, cwd=folder, env=environment) as (pip, output):
        if pip.wait() == 0:
            return
        reason = "the job is offline" if is_offline() else " ".join(output.lines()[-1:])
    raise MachineError(
        f"{requirement} is not in the cache, and pip could not get it: {reason}",
        f"{FETCH_FIRST} Or set PIP_FIND_LINKS to a folder with its wheel.",
    )
