"""Estimates how much memory a worker needs."""

from collections.abc import Sequence

from triton_builder.core.contract import fullest
from triton_builder.spec.project import Project

PROCESS_BYTES = 600 * 2**20  # torch and an exporter, with no model
COPIES_OF_WEIGHTS = 6  # held by the module, the exporter, the graph and the runtime
COPIES_OF_INPUTS = 50  # a guess at the activations and the recorded cases


def memory_estimate(project: Project, names: Sequence[str]) -> int:
    """Estimates a worker's memory in bytes. A worker that needs more and is killed is run again alone."""
    sources = project.sources(names[0])
    files = [
        file for source in sources for located in project.files_of(source).values() for file in located.files.values()
    ]
    involved = {model for name in names for model in project.involved(name)}
    inputs = max(project.spec.models[name].input_bytes(fullest(project.dims(name))) for name in involved)
    return PROCESS_BYTES + COPIES_OF_WEIGHTS * sum(file.stat().st_size for file in files) + COPIES_OF_INPUTS * inputs
