import json
import os
import signal
import subprocess
import time

import pytest

from helpers import COMMAND, run
from triton_builder.system.cache.store import Cache
from triton_builder.system.cache.upkeep import DAY, prune

ITEMS = {
    "new": (f"models/{'a' * 64}/{'1' * 32}", 0),
    "week": (f"models/{'b' * 64}/{'2' * 32}", 7),
    "old": (f"models/{'c' * 64}/{'3' * 32}", 40),
    "busy": ("scratch/tmp1", 0),
    "dead": ("scratch/tmp2", 2),
    "server": ("server/triton-2.51.0", 99),
    "users": ("models/resnet/v1", 99),
}


@pytest.fixture
def folder(tmp_path):
    for name, (place, days) in ITEMS.items():
        (tmp_path / place).mkdir(parents=True)
        (tmp_path / place / name).write_bytes(bytes(100_000))
        for path in (tmp_path / place / name, tmp_path / place):
            os.utime(path, (time.time() - days * DAY,) * 2)
    return tmp_path


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"older_than_days": 30}, "new week"),
        ({"older_than_days": 30, "max_bytes": 150_000}, "new"),
        ({"older_than_days": 0}, ""),
    ],
)
def test_prune(folder, options, kept):
    prune(Cache(folder), **options)
    left = {path.name for path in folder.glob("*/**/*") if path.is_file()}
    assert left == {*kept.split(), "busy", "server", "users"}


def test_prune_waits_for_a_build_that_is_running(spec, cache):
    with subprocess.Popen([*COMMAND, "build", spec, "--server=embedded"], stderr=subprocess.PIPE, text=True) as build:
        assert any("starting Triton" in line for line in build.stderr)
        build.send_signal(signal.SIGSTOP)  # or it might end before prune has started
        command = [*COMMAND, "cache", "prune", "--older-than=1000"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as prune:
            has_waited = any("waiting for the builds" in line for line in prune.stderr)
            build.send_signal(signal.SIGCONT)
            build.stderr.read()
            prune.stderr.read()
    assert (has_waited, build.returncode, prune.returncode) == (True, 0, 0)


def test_the_commands(folder):
    def cache(*arguments):
        return run("cache", *arguments, TRITON_BUILDER_CACHE=str(folder))

    assert json.loads(cache("show", "--json").stdout)["kept"]["models"]["items"] == 3
    assert json.loads(cache("prune", "--max-size=150kB", "--json").stdout)["removed"]["models"]["items"] == 2
    assert cache("prune", "--max-size=much").returncode == 2
    assert str(folder) in cache("show").stdout
