"""Several machines, each with a cache and a checkout of its own, and one cache between them."""

import json
import logging
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import triton_builder
from helpers import cached_entry, contents, statuses, write_spec
from triton_builder import MachineError
from triton_builder.formats import load_project
from triton_builder.pipeline.lookup import state_of
from triton_builder.system.cache.facts import MachineState
from triton_builder.system.cache.shared import READ_ONLY, URL, SharedCache
from triton_builder.system.cache.store import Cache, Entry


@pytest.fixture(scope="module")
def _first_machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    spec = write_spec(folder / "project", models={"m": {"format": "onnx"}})
    with (spec.parent / "model.py").open("a") as code:
        code.write("\nimport ctypes\nassert not ctypes.CDLL(None).getenv(b'MUST_NOT_LOAD')  # unseen by the cache\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(URL, str(folder / "shared"))
        patch.setenv("TRITON_BUILDER_CACHE", str(folder / "cache"))
        triton_builder.build(spec, server="none")
    return folder


@pytest.fixture
def first(_first_machine):
    return _first_machine


@pytest.fixture
def shared(first, tmp_path, monkeypatch):
    monkeypatch.setenv(URL, f"file://{tmp_path}/shared [1]")
    return shutil.copytree(first / "shared", tmp_path / "shared [1]")


@pytest.fixture
def checkout(first, tmp_path, monkeypatch):
    """Deeper than the first, with an empty cache and no repository."""
    monkeypatch.setenv("TRITON_BUILDER_CACHE", str(tmp_path / "cache"))
    ignore = shutil.ignore_patterns("*model_repository*")
    return shutil.copytree(first / "project", tmp_path / "some/where/else", ignore=ignore) / "builder.yaml"


def look_up(spec):
    """The entry, without building one if there is none."""
    cache = Cache(spec.parent.parent / "look-up")
    found = cached_entry(spec, cache, shared=SharedCache.from_environment(cache))
    return found if isinstance(found, Entry) else None


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def artifact_in(shared):
    (listing,) = shared.glob("v1/entries/*/*")
    return shared / "v1/files" / json.loads(listing.read_text())["record"]["files"]["artifact/model.onnx"]


def test_a_second_machine_restores_without_loading_the_model(first, shared, checkout, monkeypatch):
    monkeypatch.setenv("MUST_NOT_LOAD", "1")
    before = contents(shared)
    report = triton_builder.build(checkout, server="none")
    assert statuses(report) == {"m": "cached"}
    assert contents(report.repository) == contents(first / "project/model_repository")
    assert contents(shared) == before


@pytest.mark.parametrize("store", ["s3", "memory"])
def test_other_stores_and_an_entry_that_is_older_than_the_shared_cache(first, checkout, monkeypatch, request, store):
    place = request.getfixturevalue("bucket").name if store == "s3" else "machines"
    monkeypatch.setenv(URL, f"{store}://{place}/team cache")
    assert look_up(checkout) is None
    monkeypatch.setenv("TRITON_BUILDER_CACHE", str(first / "cache"))
    assert statuses(triton_builder.build(first / "project/builder.yaml", server="none")) == {"m": "unchanged"}
    assert look_up(checkout).record.level == "checked"


def test_other_code_gets_no_entry_and_is_told_why(shared, checkout):
    with (checkout.parent / "model.py").open("a") as code:
        code.write("Plain.forward = lambda self, x: x\n")
    assert (
        triton_builder.build(checkout, dry_run=True).models[0].reason
        == "the shared cache has a build, but model.py differs here"
    )


def test_a_dry_run_sees_the_shared_cache_and_downloads_no_model(shared, checkout, tmp_path):
    assert statuses(triton_builder.build(checkout, dry_run=True)) == {"m": "cached"}
    assert not list(tmp_path.glob("cache/models/*/*"))


def test_other_libraries_get_no_entry_but_a_container_may_judge_its_own(shared, checkout, tmp_path):
    cache, key = Cache(tmp_path / "cache"), next(shared.glob("v1/entries/*")).name
    without_libraries = MachineState(checkout.parent, [str(checkout.parent)], cache.digests)
    remote = SharedCache.from_environment(cache)
    assert "differs here" in remote.restore(key, without_libraries)
    assert not list(cache.folder.glob("models/*/*"))
    remote.restore_for_container(key, without_libraries)
    assert cache.models.read(next(cache.folder.glob("models/*/*"))).is_intact(cache.digests)


def flip_a_byte(shared):
    content = bytearray(artifact_in(shared).read_bytes())
    content[-20] ^= 1
    artifact_in(shared).write_bytes(content)


def rewrite(old, new):
    def damage(shared):
        (listing,) = shared.glob("v1/entries/*/*")
        assert old in listing.read_text()
        listing.write_text(listing.read_text().replace(old, new))

    return damage


DAMAGE = {
    "a flipped bit": flip_a_byte,
    "a lost file": lambda shared: artifact_in(shared).unlink(),
    "not JSON": rewrite("{", "<"),
    "an altered record": rewrite('"tolerance":0.001', '"tolerance":0.5'),
    "a path that leads out": rewrite('"artifact/model.onnx"', '"../../../model.onnx"'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_a_warning_and_a_read_only_job_changes_nothing(shared, checkout, caplog, monkeypatch, damage):
    DAMAGE[damage](shared)
    monkeypatch.setenv(READ_ONLY, "1")
    before = contents(shared)
    assert look_up(checkout) is None
    assert ["damaged" in warning for warning in warnings_in(caplog)] == [True]
    assert contents(shared) == before


def test_a_damaged_entry_is_built_again_and_all_its_files_are_mended(first, shared, checkout):
    for file in shared.glob("v1/files/*"):
        file.write_bytes(file.read_bytes()[::-1])
    report = triton_builder.build(checkout, server="none")
    assert statuses(report) == {"m": "built"}
    assert contents(report.repository) == contents(first / "project/model_repository")
    assert look_up(checkout) is not None


def test_a_read_only_job_uploads_nothing(first, tmp_path, monkeypatch):
    monkeypatch.setenv(URL, str(tmp_path / "shared"))
    monkeypatch.setenv(READ_ONLY, "true")
    monkeypatch.setenv("TRITON_BUILDER_CACHE", str(first / "cache"))
    triton_builder.build(first / "project/builder.yaml", server="none")
    assert not (tmp_path / "shared").exists()


@pytest.mark.parametrize(
    "url",
    [
        "s3://bucket/cache",
        "s3://key:hunter2@bucket/cache",
        "nonsense://user:hunter2@host/cache",
        "nonsense://user:hunter2/x@host/cache",
        "/dev/null/cache",
    ],
)
def test_a_cache_out_of_reach_is_one_warning(first, bucket, monkeypatch, caplog, url):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv(URL, url)
        monkeypatch.setenv("TRITON_BUILDER_CACHE", str(first / "cache"))
        overrides = ["seed=1"] if url.startswith("s3://bucket") else []  # one of them has to build
        report = triton_builder.build(first / "project/builder.yaml", overrides, server="none", repository=first / "r")
    assert report.models[0].level == "checked"
    assert ["the shared cache: " in warning for warning in warnings_in(caplog)] == [True]
    assert "hunter2" not in caplog.text


def test_a_cache_that_cannot_be_written_still_restores(shared, checkout, tmp_path, caplog):
    entry, cache = look_up(checkout), Cache(tmp_path / "another")
    remote = SharedCache.from_environment(cache)
    with remote.optional(writing=True):
        raise MachineError("the disk is full")
    assert len(warnings_in(caplog)) == 1
    assert remote.take(entry.folder.parent.name, entry.folder.name).record == entry.record


def test_what_was_just_built_again_displaces_a_newer_entry(shared, checkout, tmp_path):
    good, cache = look_up(checkout), Cache(tmp_path / "another")
    key, remote = good.folder.parent.name, SharedCache.from_environment(cache)
    state = state_of(load_project(checkout), "m", cache)

    def built(record):
        files = shutil.copytree(good.folder, tmp_path / "built", ignore=shutil.ignore_patterns("*.json"))
        return cache.models.store(key, files, record, good.facts())

    remote.offer(built(good.record.model_copy(update={"notes": ["stale"]})), state, is_new=True)
    remote.offer(good, state)
    assert remote.restore(key, state).record.notes == ["stale"]
    remote.offer(built(good.record), state, is_new=True)
    assert remote.restore(key, state).record == good.record


def test_writers_and_readers_at_once(first, shared, checkout, tmp_path, caplog):
    entry = look_up(checkout)
    key = entry.folder.parent.name
    shutil.rmtree(shared)

    def machine(index):
        cache = Cache(tmp_path / f"machine {index}")
        remote, state = SharedCache.from_environment(cache), MachineState(checkout.parent, [], cache.digests)
        for _ in range(5):
            if index % 2:
                remote.offer(entry, state)
            else:
                remote.restore_for_container(key, state)
        return index % 2 and remote.take(key, entry.folder.name).is_intact(cache.digests)

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(machine, range(8))) == 4
    assert warnings_in(caplog) == []
    assert not list(shared.glob(".partial*"))
