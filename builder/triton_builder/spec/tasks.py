"""The rules for declaring a task."""

from collections.abc import Iterator

from triton_builder.core.contract import BATCH
from triton_builder.core.errors import suggest
from triton_builder.spec.project import Project
from triton_builder.spec.schema import STEP, Model, Task
from triton_builder.spec.task_kinds import PROMPT_KEYS, TASK_KINDS


def wrong_task(project: Project, name: str) -> Iterator[str]:
    task, kind = project.spec.tasks[name], project.kind_of_task(name)
    if kind not in TASK_KINDS:
        yield f"there is no task '{name}'; {suggest(name, TASK_KINDS)} Under another name, a task needs its 'kind'"
    elif model := project.spec.models.get(task.model):
        if problem := _wrong_model(project, task, model, kind):
            yield problem
        for key in _idle_keys(project, name):
            yield f"'{key}' has no meaning for this task"


def _wrong_model(project: Project, task: Task, model: Model, kind: str) -> str | None:
    source = project.spec.sources.get(model.source or "")
    is_decoder = model.method == STEP
    if model.state or model.has_own_code:
        return f"{task.model} has state or is a Python model, and a task calls neither"
    if is_decoder and not TASK_KINDS[kind].decodes:
        decoding = [name for name, other in TASK_KINDS.items() if other.decodes]
        return f"{task.model} is a decoder, which goes with {' or '.join(decoding)}"
    if is_decoder or not TASK_KINDS[kind].runs_once:
        if is_decoder and (source is None or source.huggingface):
            return None
        return f"{task.model} is not the decoder of a 'huggingface' source, with method: {STEP}, as init writes it"
    shapes = [model.batch_first_shape(name) for name in model.inputs]
    if model.links or any(shape[:1] != [BATCH] or len(shape) < 2 for shape in shapes):
        return f"each input of {task.model} must declare a shape with '{BATCH}' first, and a further axis"
    batch = model.dims.get(BATCH) or project.spec.dims.get(BATCH)
    if batch and (batch.min or 1) > 1:
        return f"a request may have one row, so the '{BATCH}' of {task.model} must start at 1"
    if source and not (source.huggingface or task.processor):
        return f"{task.model} has no 'huggingface' source, so name its tokenizer or processor under 'processor'"
    return None


def _idle_keys(project: Project, name: str) -> list[str]:
    used = set(TASK_KINDS[project.kind_of_task(name)].keys)
    used.discard("output" if project.decodes(name) else "generation")
    if project.medium_of(name) != "text":
        used -= {"truncate", *PROMPT_KEYS}
    others = {key for kind in TASK_KINDS.values() for key in kind.keys} - used
    return sorted(key for key in others if getattr(project.spec.tasks[name], key))
