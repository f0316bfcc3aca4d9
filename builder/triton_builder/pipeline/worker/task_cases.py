"""Runs the task that calls a model, to get the tensors that the model will really see."""

from collections.abc import Iterator, Mapping

from triton_builder.core.cases import SAMPLE, Arrays, Case
from triton_builder.core.contract import Contract
from triton_builder.core.errors import needs_extra
from triton_builder.sources.reference import ModelReference
from triton_builder.verification.cases.recorded import sizes_of

Rows = Mapping[str, dict[str, bytes]]  # by name, each with the task's inputs


def inputs_through(task: str, reference: ModelReference, rows: Rows | None) -> Iterator[tuple[str, list[Arrays]]]:
    """Yields each row's name, with the model's inputs. With no `rows`, they are the task's own samples."""
    with needs_extra("huggingface", "a task"):
        from triton_builder.tasks.capture import inputs_for
        from triton_builder.tasks.reference import LibraryReference
    return inputs_for(LibraryReference(reference.project, reference.reference, task), reference.name, rows)


def task_cases(reference: ModelReference, contract: Contract) -> list[Case]:
    """Returns cases for the samples of a model's task, so that a search for precision knows of an empty text too."""
    if (task := reference.project.sampling_task(reference.name)) is None:
        return []
    calls = ((why, one, sizes_of(one, contract)) for why, each in inputs_through(task, reference, None) for one in each)
    return [Case(sizes, one, reference.run(one, sizes), f"{SAMPLE}{why}, through {task}") for why, one, sizes in calls]
