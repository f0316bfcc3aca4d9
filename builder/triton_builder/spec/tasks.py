"""The rules for declaring a task."""

import typing
from collections.abc import Iterator

from triton_builder.core.contract import BATCH, TaskKind
from triton_builder.core.errors import suggest
from triton_builder.spec.project import Project
from triton_builder.spec.schema import STEP


def wrong_task(project: Project, name: str) -> Iterator[str]:
    task, kind, kinds = project.spec.tasks[name], project.kind_of_task(name), typing.get_args(TaskKind)
    if kind not in kinds:
        yield f"there is no task '{name}'; {suggest(name, kinds)} Under another name, a task needs its 'kind'"
    if kind not in kinds or (model := project.spec.models.get(task.model)) is None:
        return
    source = project.spec.sources.get(model.source or "")
    if model.state or model.has_own_code:
        yield f"{task.model} has state or is a Python model, and a task calls neither"
    elif kind == "generate" or (kind == "transcribe" and model.method == STEP):
        if model.method != STEP or (source and not source.huggingface):
            yield f"{task.model} is not the decoder of a 'huggingface' source, with method: {STEP}, as init writes it"
    elif model.method == STEP:
        yield f"{task.model} is a decoder, which goes with generate or transcribe"
    elif model.links or any(
        model.batch_first_shape(one)[:1] != [BATCH] or len(model.batch_first_shape(one)) < 2 for one in model.inputs
    ):
        yield f"each input of {task.model} must declare a shape with '{BATCH}' first, and a further axis"
    elif (batch := model.dims.get(BATCH) or project.spec.dims.get(BATCH)) and (batch.min or 1) > 1:
        yield f"a request may have one row, so the '{BATCH}' of {task.model} must start at 1"
    elif source and not (source.huggingface or task.processor):
        yield f"{task.model} has no 'huggingface' source, so name its tokenizer or processor under 'processor'"
    used = {
        "generation": model.method == STEP,
        "output": model.method != STEP,
        "activation": kind in ("rerank", "classify"),
    }
    for key in [key for key, is_used in used.items() if getattr(task, key) and not is_used]:
        yield f"'{key}' has no meaning for this task"
