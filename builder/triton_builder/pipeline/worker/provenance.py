"""Describes where a model's weights came from, and writes the notes of its summary."""

from collections.abc import Sequence
from typing import Any

from triton_builder.core.evidence import Weights
from triton_builder.sources.kinds import SOURCES
from triton_builder.sources.loading import LoadedSource
from triton_builder.spec.project import Project
from triton_builder.system.cache.watcher import Watcher
from triton_builder.verification.frozen import Finding
from triton_builder.verification.survey import Survey


def weights_of(project: Project, name: str, loaded: LoadedSource, watcher: Watcher) -> Weights:
    source, by_key = SOURCES[project.spec.sources[name].kind], project.files_of(name)
    files = [by_key[key] for key in dict.fromkeys([source.key, "checkpoint"]) if key in by_key]
    origins: dict[str, Any] = {key: located.origin for key, located in by_key.items()}
    return Weights(
        **origins | {source.key: source.origin(project, name)},
        sha256=files[-1].sha256 if files else None,
        kind=loaded.checkpoint.weights if loaded.checkpoint else None,
        prefix=loaded.checkpoint.prefix if loaded.checkpoint else None,
        hub=dict(pair for located in by_key.values() for pair in located.hub.items())
        if files
        else watcher.hub_commits(),
    )


def notes_on(
    project: Project, survey: Survey, loaded: LoadedSource, frozen: Sequence[Finding], watcher: Watcher
) -> list[str]:
    call, source = survey.call, project.spec.sources[str(survey.reference.model.source)]
    notes = list(loaded.checkpoint.notes) if loaded.checkpoint else []
    notes += survey.notes
    if len(call.binding.by_order) > 1:
        pairs = ", ".join(f"{parameter}={tensor}" for parameter, tensor in call.binding.by_order.items())
        notes.append(f"These inputs name no parameter, so they are passed by order: {pairs}.")
    for name, (producer, _) in survey.reference.model.links.items():
        if project.spec.models[producer].has_own_code:
            shapes = [case.inputs[name].shape for case in survey.cases]
            low, high = ([pick(axis) for axis in zip(*shapes, strict=True)] for pick in (min, max))
            seen = f"'{name}' covers only the shapes that {producer}'s examples gave, {low} to {high}"
            notes.append(f"{seen}. For others, give it a dtype and a shape beside 'from'.")
    if source.is_program:
        notes.append("Compared with its source file, so any fault of the export which made that file is still there.")
    loads = source.checkpoint or not SOURCES[source.kind].runs_user_code or source.depends_on or watcher.saw_data()
    if not loads and any(True for _ in call.module.parameters()):
        notes.append("Its source has no checkpoint and its factory read no file, so the weights may be untrained.")
    for line in dict.fromkeys(finding.site.lines[0] for finding in frozen if finding.verdict is None):
        notes.append(
            f"The export froze a Python value at {line}, so a request that needs another value fails with an error. "
            f'With accept_frozen: ["{line}"] it would get an answer, which may be wrong.'
        )
    if accepted := dict.fromkeys(finding.site.line for finding in frozen if finding.verdict == "accepted"):
        notes.append(f"By accept_frozen, nothing guards what the export froze at {' and '.join(accepted)}.")
    if survey.reference.model.keep_fp32 and survey.reference.model.precision == "fp32":
        notes.append("keep_fp32 has no effect, since the precision is fp32.")
    if wide := [name for name, tensor in survey.reference.model.inputs.items() if tensor.dtype == "bfloat16"]:
        notes.append(
            f"Not every back end and client carries bfloat16, so these are sent as float32: {', '.join(wide)}."
        )
    return notes
