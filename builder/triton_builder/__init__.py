"""From PyTorch checkpoints to a validated NVIDIA Triton model repository.

Progress goes to the `triton_builder` logger: steps at INFO, the models' and the server's own output at DEBUG.
"""

import importlib
from typing import TYPE_CHECKING

from triton_builder.errors import BuilderError, CheckError, InputError, MachineError

if TYPE_CHECKING:
    from triton_builder.jobs.bench import bench
    from triton_builder.jobs.build import build
    from triton_builder.jobs.deploy import deploy
    from triton_builder.jobs.deployments import deployments
    from triton_builder.jobs.doctor import doctor
    from triton_builder.jobs.export import export
    from triton_builder.jobs.image import image
    from triton_builder.jobs.init import init
    from triton_builder.jobs.inspect import inspect
    from triton_builder.jobs.manifests import manifests
    from triton_builder.jobs.prune import prune
    from triton_builder.jobs.report import report
    from triton_builder.jobs.rollback import rollback
    from triton_builder.jobs.serve import serve
    from triton_builder.jobs.tune import tune
    from triton_builder.jobs.validate import validate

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
    "doctor",
    "export",
    "image",
    "init",
    "inspect",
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
    if name in __all__:
        return getattr(importlib.import_module(f"triton_builder.jobs.{name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
