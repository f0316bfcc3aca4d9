"""Gets the ONNX Runtime that a build for a GPU checks graphs with: the CUDA build of the server's version."""

from collections.abc import Iterable

from triton_builder.core.releases import Release, known_releases
from triton_builder.core.runtime import numbers
from triton_builder.formats.onnx import Onnx
from triton_builder.serving.launchers.embedded_install import PYTHON
from triton_builder.spec.project import Project
from triton_builder.system.cache.store import Cache
from triton_builder.system.pip import install_apart
from triton_builder.system.requirements import unmet

DISTRIBUTION = "onnxruntime-gpu"
OLDEST = (1, 22)  # that this package runs with


def gpu_runtime_version(release: Release) -> str:
    """Returns MAJOR.MINOR, since PyPI lacks some of the patch releases in NVIDIA's images.

    Where the release's version is not known, it is the last known one, whose graphs a later version loads too.
    """
    known = [one.onnxruntime for one in known_releases().values() if one.onnxruntime and one.tag <= release.tag]
    major, minor = max(numbers(known[-1])[:2], OLDEST)
    return f"{major}.{minor}"


def gpu_runtime_requirement(release: Release) -> str:
    return f"{DISTRIBUTION}=={gpu_runtime_version(release)}.*"


def gpu_runtime_for(project: Project, names: Iterable[str], cache: Cache) -> list[str]:
    """Returns the folder to import ONNX Runtime from, if one of these models is an ONNX graph."""
    formats = {project.spec.models[name].format for name in names if name in project.spec.models}
    return install_gpu_runtime(project.release, cache) if Onnx.name in formats else []


def install_gpu_runtime(release: Release, cache: Cache) -> list[str]:
    """It goes into the cache, since it would overwrite the files of the CPU's onnxruntime. The user's own is kept."""
    if not unmet([DISTRIBUTION]):
        return []
    folder = cache.downloads / f"{DISTRIBUTION}-{gpu_runtime_version(release)}-python{PYTHON}"
    return [str(install_apart(gpu_runtime_requirement(release), folder))]
