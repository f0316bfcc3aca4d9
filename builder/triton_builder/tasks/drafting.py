"""Adds the tasks that fit a transformers model to its draft, or says why none does."""

from triton_builder.core.errors import InputError
from triton_builder.sources.drafting.draft import Draft, Noted
from triton_builder.sources.huggingface.draft import DraftedModel
from triton_builder.spec.task_kinds import TASK_KINDS
from triton_builder.tasks.folder import require_fast, require_torch_free
from triton_builder.tasks.kinds import module_of

BULK_KINDS = ("embed", "rerank")  # their requests bring many texts
MOST_SHORT_TEXTS = 64


def add_tasks(draft: Draft) -> None:
    drafted: DraftedModel = draft.transformers
    fitting = {kind: model for kind in TASK_KINDS if (model := module_of(kind).model_for(drafted))}
    if not fitting:
        draft.notes.append(f"It gets tensor models and no task, since none serves a {drafted.kind.__name__}.")
    for kind, model in fitting.items():
        try:
            _require_processors(drafted, list(draft.models[model]["inputs"]))
        except InputError as error:
            draft.notes.append(f"It gets tensor models and no task '{kind}', since {error.message}.")
            continue
        if kind in BULK_KINDS and "tokens" in draft.dims and len(draft.models) == 1:
            _batch_by_tokens(draft)
        keys = {"model": model} | ({"processor": drafted.processor} if drafted.processor else {})
        if kind in draft.models:
            draft.tasks[f"{kind}_task"] = Noted(keys | {"kind": kind}, TASK_KINDS[kind].summary)
        else:
            draft.tasks[kind] = Noted(keys, TASK_KINDS[kind].summary)


def _batch_by_tokens(draft: Draft) -> None:
    """Lets a batch hold many short texts, in no more tokens than its few long ones had."""
    tokens = getattr(draft.dims["tokens"], "value", draft.dims["tokens"])
    budget = tokens.get("budget") or draft.dims["batch"]["max"] * tokens["max"]
    draft.dims["tokens"] = Noted(tokens | {"budget": budget}, "the budget bounds a batch's rows times their length")
    draft.dims["batch"] = draft.dims["batch"] | {"max": MOST_SHORT_TEXTS}


def _require_processors(drafted: DraftedModel, inputs: list[str]) -> None:
    files = drafted.files
    if "input_ids" in inputs:
        require_fast(files.tokenizer)
    if "pixel_values" in inputs:
        if not files.is_timm:
            require_torch_free(files.image)
    elif drafted.kind.main_input_name != "input_ids" and not drafted.is_chain:
        require_torch_free(files.audio)
    if drafted.is_a("ForCTC"):
        _ = files.tokenizer  # it must have one
