"""A project on its way to Ray's nodes. Code travels as the runtime environment, and data through the shared cache.

A node rebuilds the folders under a prefix of its own, so that every relative path leads where it does here.
"""

import itertools
import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from triton_builder.core.errors import InputError
from triton_builder.formats.python.files import own_files
from triton_builder.spec.project import Project
from triton_builder.system.cache.facts import native_files
from triton_builder.system.cache.shared import SharedCache
from triton_builder.system.cache.store import Cache, package_files
from triton_builder.system.files import files_under

log = logging.getLogger(__name__)

LARGEST_WITH_CODE = 2**20
MOST_CODE_BYTES = 100 * 2**20
FOLDERS = "folders"


@dataclass(frozen=True)
class Data:
    """The digests of a job's data files, keyed by their paths on the sending machine."""

    in_place: Mapping[Path, str]
    downloads: Mapping[Path, str]  # from the Hub or S3; these need not keep their paths


def stage_code(project: Project, cache: Cache, folder: Path) -> dict[str, object]:
    """Returns the runtime environment. This package goes along, so that every node runs the same steps."""
    copies = {folder / "triton_builder" / name: file for name, file in package_files().items()}
    total, private, tree = 0, _credentials(project), folder / "project" / FOLDERS
    tree.mkdir(parents=True)
    for file in {file for top in _code_folders(project) for file in _files_around(top, cache)}:
        (copy := below(tree, file)).parent.mkdir(parents=True, exist_ok=True)
        # An empty placeholder. Without it, a library that tests for the file would silently build another model.
        copy.touch()
        if _travels_with_code(file) and file.resolve() not in private:
            copies[copy] = file
            if (total := total + file.stat().st_size) > MOST_CODE_BYTES:
                raise InputError(
                    f"the small files around the spec and its code are over {MOST_CODE_BYTES // 2**20} MiB, at {file}",
                    "They travel to Ray's nodes. Put a file named .rayignore into each folder that need not.",
                )
    for copy, file in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    packages = [
        *project.spec.requirements,
        *(line for one in project.spec.models.values() for line in one.requirements),
    ]
    environment = {"working_dir": str(folder / "project"), "py_modules": [str(folder / "triton_builder")]}
    return {**environment, **({"pip": packages} if packages else {})}


def send_data(project: Project, names: Sequence[str], cache: Cache, shared: SharedCache) -> Data:
    """Uploads the files that the spec names for these models, and any that native code may read beside the factory."""
    sources, models = project.sources(names[0]), {model for name in names for model in project.involved(name)}
    named = [project.path(file) for source in sources for file in project.spec.sources[source].depends_on]
    for model in (project.spec.models[model] for model in models):
        named += map(project.path, [*model.example_files, *model.request_folders])
        named += own_files(project.path(model.code)).values() if model.code else []
    names = [*names, *filter(None, map(project.task_read_by, names))]
    named += [
        project.path(file) for name in names for file in (*project.data_files(name), *project.calibration_of(name))
    ]
    named += [file for folder in project.code_folders(sources) for file in native_files(folder)]
    in_place = [file for path in named for file in (files_under(path).values() if path.is_dir() else [path])]
    for file in _credentials(project) & {file.resolve() for file in in_place}:
        raise InputError(f"the credentials in {file} would travel to the shared cache", "Move them out of that folder.")
    downloads: list[Path] = []
    for (owner, key), located in project.located.items():
        if owner in {"files": models, "processor": project.spec.tasks}.get(key, sources):
            for file in located.files.values():
                (downloads if file in located.downloads else in_place).append(file)
    return Data(_sent(in_place, cache, shared), _sent(downloads, cache, shared))


def unpack(data: Data, working_folder: Path, prefix: Path, cache: Cache, shared: SharedCache) -> dict[Path, Path]:
    """Recreates the project's files on a node, and returns each data file's new path."""
    if (working_folder / FOLDERS).exists():
        shutil.copytree(working_folder / FOLDERS, prefix, dirs_exist_ok=True)
    for file in files_under(prefix).values():
        if not file.stat().st_size and file.suffix != ".py":
            os.utime(file, (0, 0))
    places = {path: _received(digest, cache, shared) for path, digest in data.downloads.items()}
    for path, digest in data.in_place.items():
        places[path] = link = below(prefix, path)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(_received(digest, cache, shared))
    return places


def below(prefix: Path, path: Path) -> Path:
    return prefix / os.path.abspath(path).lstrip("/")


def _code_folders(project: Project) -> set[Path]:
    """Returns the project's code folders. A folder inside a package is widened to the whole package."""

    def top(folder: Path) -> Path:
        chain = [folder, *folder.parents]
        return [folder, *itertools.takewhile(lambda one: (one / "__init__.py").exists(), chain)][-1]

    return set(map(top, project.all_code_folders()))


def _credentials(project: Project) -> set[Path]:
    return {project.path(file).resolve() for source in project.spec.sources.values() if (file := source.s3.credentials)}


def _files_around(top: Path, cache: Cache) -> Iterator[Path]:
    for parent, folders, names in os.walk(top, followlinks=True):
        here = Path(parent)
        folders[:] = [name for name in folders if not _stays(here / name, cache)]
        yield from (here / name for name in names if (here / name).is_file())


def _travels_with_code(file: Path) -> bool:
    """Returns whether a file is sent with the code. Hidden files are not: a .env must not reach a cluster."""
    return not file.name.startswith(".") and (file.suffix == ".py" or file.stat().st_size <= LARGEST_WITH_CODE)


def _stays(folder: Path, cache: Cache) -> bool:
    """Returns whether to skip a folder: hidden, ignored, a cache, an environment, a built model or a symlink loop."""
    marks = (".rayignore", "pyvenv.cfg", "conda-meta", "config.pbtxt")
    if folder.name.startswith(".") or folder.name == "__pycache__" or folder.resolve() == cache.folder:
        return True
    return any((folder / mark).exists() for mark in marks) or folder.parent.resolve().is_relative_to(folder.resolve())


def _sent(files: Sequence[Path], cache: Cache, shared: SharedCache) -> dict[Path, str]:
    digests = {file: digest for file in files if (digest := cache.digests.file(file))}
    for file, digest in digests.items():
        log.info("sending %s to the shared cache", file.name, extra={"update": True})
        shared.put_file(file, digest)
    return digests


def _received(digest: str, cache: Cache, shared: SharedCache) -> Path:
    file = cache.folder / "downloads" / digest / "file"
    if cache.digests.file(file) != digest:
        with cache.scratch() as scratch:
            shared.get_file(digest, scratch / "file")
            file.parent.mkdir(parents=True, exist_ok=True)
            (scratch / "file").replace(file)
    return file
