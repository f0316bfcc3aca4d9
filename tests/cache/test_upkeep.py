import json
import os
import time

import pytest

from helpers import run
from triton_builder.cache.store import Cache
from triton_builder.cache.upkeep import DAY, prune

IDLE_DAYS = {
    "models/a/new": 0,
    "models/b/week": 7,
    "models/c/old": 40,
    "scratch/busy": 0,
    "scratch/dead": 2,
    "server/x": 99,
}


@pytest.fixture
def folder(tmp_path):
    for name, days in IDLE_DAYS.items():
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "file").write_bytes(bytes(100_000))
        for path in (tmp_path / name / "file", tmp_path / name):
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
    assert {path.parent.name for path in folder.rglob("file")} == {*kept.split(), "busy", "x"}


def test_the_commands(folder):
    def cache(*arguments):
        return run("cache", *arguments, TRITON_BUILDER_CACHE=str(folder))

    assert json.loads(cache("show", "--json").stdout)["kept"]["models"]["items"] == 3
    assert json.loads(cache("prune", "--max-size=150kB", "--json").stdout)["removed"]["models"]["items"] == 2
    assert cache("prune", "--max-size=much").returncode == 2
    assert str(folder) in cache("show").stdout
