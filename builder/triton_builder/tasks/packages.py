"""The packages that a task needs. The main process asks for them, so this imports nothing heavy."""

from triton_builder.spec.project import Project
from triton_builder.spec.task_kinds import TASK_KINDS

TRANSFORMERS = ["transformers>=5", "jinja2>=3.1"]  # for tokenizers, processors and chat templates, without torch
BY_MEDIUM = {"text": [], "image": ["pillow>=10"], "audio": ["av>=14", "soxr>=0.3"]}
SAMPLE_WRITER = "soundfile>=0.12"


def server_packages(project: Project, task: str) -> list[str]:
    return [*TRANSFORMERS, *BY_MEDIUM[project.medium_of(task)]]


def reference_packages(project: Project, task: str) -> list[str]:
    """Returns what the task's check needs beyond those."""
    by_medium = {"text": TASK_KINDS[project.kind_of_task(task)].packages, "image": [], "audio": [SAMPLE_WRITER]}
    return list(by_medium[project.medium_of(task)])
