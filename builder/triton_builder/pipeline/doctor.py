"""Reports which tools and hardware this machine has, and how to get the missing ones."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from triton_builder.core.contract import Frozen
from triton_builder.core.errors import BuilderError, MachineError, machine_errors
from triton_builder.core.releases import DEFAULT_RELEASE, find_release
from triton_builder.formats import EXPORT_FORMATS, load_project
from triton_builder.pipeline.prerequisites import PEFT, packages_to_build
from triton_builder.serving.launchers import embedded_install
from triton_builder.serving.launchers.base import Needs
from triton_builder.serving.launchers.embedded import Embedded
from triton_builder.sources.huggingface import HuggingFace
from triton_builder.spec.task_kinds import SENTENCE_TRANSFORMERS
from triton_builder.system.cache.shared import URL, SharedCache
from triton_builder.system.cache.store import Cache, cache_folder
from triton_builder.system.containers.engine import connect
from triton_builder.system.containers.gpu_support import require_gpu_runs
from triton_builder.system.containers.images import find_image
from triton_builder.system.hardware import driver_cuda_version, find_gpu
from triton_builder.system.requirements import install_command, unmet
from triton_builder.tasks.packages import BY_MEDIUM, SAMPLE_WRITER

OPTIONAL_PACKAGES = {
    "Hugging Face models": [*HuggingFace.requirements, SENTENCE_TRANSFORMERS],
    "audio tasks": [SAMPLE_WRITER, *BY_MEDIUM["audio"]],
    "adapters": [PEFT],
}


class Finding(Frozen):
    name: str
    ok: bool
    detail: str
    fix: str = ""


@machine_errors()
def doctor(spec: str | os.PathLike[str] | None = None) -> list[Finding]:
    """Returns the findings about this machine, and about the packages for a spec. Nothing is downloaded or changed."""
    libraries = dict.fromkeys(
        library
        for form in reversed(EXPORT_FORMATS.values())
        for on_gpu in (False, True)
        for library in form.libraries(on_gpu=on_gpu)
    )
    findings = [
        *(_library(one.purpose, one.module, one.fix) for one in libraries),
        *(_packages(purpose, packages) for purpose, packages in OPTIONAL_PACKAGES.items()),
        _gpu(),
        _embedded_server(),
        _engine(),
        _library("--ray", "ray", "Optional: pip install 'triton-builder[ray]'"),
        _cache(),
        *_shared_cache(),
    ]
    if spec:
        project = load_project(Path(spec))
        needed = {line for name in project.names for line in packages_to_build(project, name)}
        findings.append(_packages(f"packages for {spec}", sorted(needed)))
    return findings


def _packages(purpose: str, requirements: Sequence[str]) -> Finding:
    if problems := unmet(requirements):
        detail = "; ".join(f"{line}, {problem}" for line, problem in problems.items())
        return Finding(name=purpose, ok=False, detail=f"needs {detail}", fix=install_command(problems))
    return Finding(name=purpose, ok=True, detail=", ".join(requirements) or "it needs no further ones")


def _ask(code: str) -> tuple[bool, str]:
    """Runs in a child process, since a broken native library can crash the one that imports it."""
    done = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=False)
    lines = (done.stderr if done.returncode else done.stdout).splitlines()
    return done.returncode == 0, lines[-1] if lines else f"exit status {done.returncode}"


def _library(name: str, module: str, fix: str) -> Finding:
    ok, answer = _ask(f"import {module}; print('{module}', {module}.__version__)")
    return Finding(name=name, ok=ok, detail=answer.removeprefix("ModuleNotFoundError: "), fix="" if ok else fix)


def _gpu() -> Finding:
    if (gpu := find_gpu()) is None:
        return Finding(name="gpu", ok=False, detail="none answers", fix="Optional: builds target the CPU without one")
    detail = str(gpu)
    ok, answer = _ask("import torch; torch.zeros(1, device='cuda')")
    if ok:
        return Finding(name="gpu", ok=True, detail=detail)
    return Finding(name="gpu", ok=False, detail=f"{detail}; {answer}", fix="Install a CUDA build of torch")


def _embedded_server() -> Finding:
    try:
        Embedded(cache_folder()).require_meets({"a task": Needs(gpu=False, python=True)})
    except MachineError as error:
        return Finding(name="embedded server", ok=False, detail=error.message, fix=error.fix)
    state = "installed" if embedded_install.home(cache_folder()).exists() else "downloaded on first use"
    return Finding(name="embedded server", ok=True, detail=f"Triton {embedded_install.TRITON_VERSION}, {state}")


def _engine() -> Finding:
    try:
        engine = connect()
        image = find_release(DEFAULT_RELEASE).server_image
        require_gpu_runs(image, find_gpu() if engine.is_local else None, driver_cuda_version())
        state = "has" if find_image(engine, image) else "would pull"
    except MachineError as error:
        return Finding(name="container engine", ok=False, detail=error.message, fix=error.fix)
    return Finding(name="container engine", ok=True, detail=f"{engine.name}, which {state} {image}")


def _cache() -> Finding:
    folder = cache_folder()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        return Finding(name="cache", ok=False, detail=f"{folder} is not writable", fix="Set TRITON_BUILDER_CACHE")
    return Finding(name="cache", ok=True, detail=f"{folder}, {shutil.disk_usage(existing).free / 2**30:.0f} GiB free")


def _shared_cache() -> list[Finding]:
    if (shared := SharedCache.from_environment(Cache(cache_folder()))) is None:
        return []
    try:
        access = ", read-only" if shared.read_only else ""
        detail = f"{shared.remote}{access}{'' if shared.remote.names('') else ', empty'}"
    except BuilderError as error:
        return [Finding(name="shared cache", ok=False, detail=error.message, fix=error.fix or f"Check {URL}")]
    return [Finding(name="shared cache", ok=True, detail=detail)]
