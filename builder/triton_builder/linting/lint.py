"""Applies every rule to every model of a repository."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from triton_builder.core.arguments import PathLike
from triton_builder.core.errors import BuilderError, InputError, machine_errors
from triton_builder.core.releases import DEFAULT_RELEASE, Release, find_release
from triton_builder.linting import ensembles, layout, settings, tensors
from triton_builder.linting.findings import Finding, LintReport, NotExamined, Problem, Result
from triton_builder.linting.unopened import aoti_results, plan_results
from triton_builder.release.deployment.destination import HEADER
from triton_builder.release.deployment.stored_versions import read_version
from triton_builder.serving.hand_written import folder as platforms
from triton_builder.serving.hand_written.folder import CONFIG, ModelFolder, UnreadableConfig, read_folder
from triton_builder.serving.repository.manifest_file import read_manifest
from triton_builder.system.cache.store import Cache, cache_folder
from triton_builder.system.storage.urls import open_remote

log = logging.getLogger(__name__)


@machine_errors()
def lint(repository: PathLike, *, triton: str | None = None, run_python: bool = False) -> LintReport:
    """Examines a repository and changes nothing. What is wrong does not raise: it is listed in `findings`."""
    root = Path(repository).resolve()
    if not root.is_dir():
        raise InputError(f"{root} is not a folder", "Name the repository, such as model_repository.")
    if (root / CONFIG).exists():
        raise InputError(f"{root} is one model, not a repository", f"Name its parent, {root.parent}.")
    try:
        release = find_release(triton) if triton else None
    except ValueError as error:
        raise InputError(f"--triton: {error}") from None
    results: dict[str, list[Result]] = {}
    folders: dict[str, ModelFolder] = {}
    for path in sorted(path for path in root.iterdir() if not path.is_file()):
        if stray := layout.stray(path):
            results[path.name] = [stray]
            continue
        try:
            folders[path.name] = read_folder(path)
        except UnreadableConfig as error:
            fix = "Correct it. Triton's model_config.proto has the fields."
            results[path.name] = [Problem("syntax", f"it does not parse: {error.problem}", fix, line=error.line)]
    if not (folders or results):
        raise InputError(f"{root} holds no model")
    unread = set(results)
    for name, folder in folders.items():
        log.info("%s: examining it", name)
        results[name] = list(_results(folder, folders, unread, release, run_python=run_python))
    return _report(root, folders, dict(sorted(results.items())))


def _results(
    folder: ModelFolder,
    folders: Mapping[str, ModelFolder],
    unread: set[str],
    release: Release | None,
    *,
    run_python: bool,
) -> Iterator[Result]:
    yield from layout.results(folder)
    of_tensors = list(tensors.problems(folder.config))
    yield from of_tensors
    yield from settings.problems(folder)
    if folder.platform == platforms.ENSEMBLE:
        yield from ensembles.results(folder, folders, unread)
    elif folder.platform in platforms.FILES:
        built_for = _release_if_as_built(folder)
        may_run = not of_tensors and built_for is None  # a build has tried all that the trials would
        release = release or find_release(built_for or DEFAULT_RELEASE)
        for version in folder.served_versions:
            if (file := folder.model_file(version)).exists():
                yield from _of_file(folder, file, release, may_run=may_run, run_python=run_python)
    elif folder.platform:
        yield NotExamined(f"its files, since the back end '{folder.platform}' is not known here")


def _of_file(folder: ModelFolder, file: Path, release: Release, *, may_run: bool, run_python: bool) -> Iterator[Result]:
    """Each runtime is imported only if the repository has a model for it."""
    if folder.platform == platforms.ONNX:
        from triton_builder.linting import onnx_models

        yield from onnx_models.results(folder, file, release, may_run=may_run)
    elif folder.platform == platforms.TORCHSCRIPT:
        from triton_builder.linting import torchscript_models

        yield from torchscript_models.results(folder, file, may_run=may_run)
    elif folder.platform == platforms.PYTHON:
        from triton_builder.linting import python_models

        yield from python_models.results(folder, file, may_run=may_run, run_python=run_python)
    elif folder.platform == platforms.PLAN:
        yield from plan_results(folder, file)
    else:
        yield from aoti_results(folder, file, release)


def _release_if_as_built(folder: ModelFolder) -> str | None:
    """Returns the release that this tool has built the model for, unless it has been changed since."""
    with suppress(BuilderError):
        if manifest := read_manifest(folder.path):
            is_altered = manifest.altered_files(folder.path, Cache(cache_folder()).digests.file)
            return None if is_altered else manifest.triton
        if folder.text.startswith(HEADER.decode()) and folder.served_versions:
            deployed = read_version(open_remote(str(folder.path.parent)), folder.name, folder.served_versions[-1])
            return deployed.manifest.triton if deployed and not deployed.manifest.hand_written else None
    return None


def _report(root: Path, folders: Mapping[str, ModelFolder], results: Mapping[str, list[Result]]) -> LintReport:
    findings = []
    not_examined: dict[str, list[str]] = {}
    for name, found in results.items():
        for one in dict.fromkeys(found):
            if isinstance(one, NotExamined):
                not_examined.setdefault(name, []).append(one.what)
                continue
            file = str((one.file or root / name / CONFIG).relative_to(root))
            line = folders[name].line_of(*one.near) if one.near and not one.file else one.line
            findings.append(Finding(model=name, file=file, line=line, code=one.code, problem=one.problem, fix=one.fix))
    return LintReport(repository=root, models=list(folders), findings=findings, not_examined=not_examined)
