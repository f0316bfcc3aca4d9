"""From PyTorch checkpoints to a validated NVIDIA Triton model repository.

Progress goes to the `triton_builder` logger: steps at INFO, the models' and the server's own output at DEBUG.
"""

from typing import TYPE_CHECKING

from triton_builder import api
from triton_builder.core.errors import BuilderError, CheckError, InputError, MachineError

if TYPE_CHECKING:
    from triton_builder.linting.lint import lint
    from triton_builder.performance.bench import bench
    from triton_builder.performance.report import report
    from triton_builder.performance.tune import tune
    from triton_builder.pipeline.build import build
    from triton_builder.pipeline.doctor import doctor
    from triton_builder.pipeline.export import export
    from triton_builder.pipeline.fetch import fetch
    from triton_builder.pipeline.init import init
    from triton_builder.release.deploy import deploy
    from triton_builder.release.deployments import deployments
    from triton_builder.release.diff import diff
    from triton_builder.release.image import image
    from triton_builder.release.manifests import manifests
    from triton_builder.release.prune import prune
    from triton_builder.release.rollback import rollback
    from triton_builder.serving.infer import infer
    from triton_builder.serving.serve import serve
    from triton_builder.serving.validate import validate
    from triton_builder.sources.inspect import inspect

__version__ = "0.1.0"
__all__ = [
    "BuilderError",
    "CheckError",
    "InputError",
    "MachineError",
    "bench",
    "build",
    "deploy",
    "deployments",
    "diff",
    "doctor",
    "export",
    "fetch",
    "image",
    "infer",
    "init",
    "inspect",
    "lint",
    "manifests",
    "prune",
    "report",
    "rollback",
    "serve",
    "tune",
    "validate",
]


def __getattr__(name: str) -> object:
    # The worker and every model instance on the embedded server import this package, and need none of the jobs.
    if name in api.LAYERS:
        return api.function(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
