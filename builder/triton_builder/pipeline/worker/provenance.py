"""Describes where a model's weights came from, and writes the notes of its summary."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from triton_builder.core.evidence import Weights
from triton_builder.sources.kinds import SOURCES
from triton_builder.sources.loading import LoadedSource
from triton_builder.spec.project import Project
from triton_builder.spec.schema import Model
from triton_builder.system.cache.watcher import Watcher
from triton_builder.verification.survey import Survey
from triton_builder.verification.traces.frozen import Finding


def weights_of(project: Project, name: str, loaded: LoadedSource, watcher: Watcher) -> Weights:
    source, located = SOURCES[project.spec.sources[name].kind], project.files_of(name)
    files = [located[key] for key in dict.fromkeys([source.key, "checkpoint"]) if key in located]
    origins: dict[str, Any] = {key: file.origin for key, file in located.items()}
    origins[source.key] = source.origin(project, name)
    commits = {repository: commit for file in located.values() for repository, commit in file.hub.items()}
    return Weights(
        **origins,
        sha256=files[-1].sha256 if files else None,
        kind=loaded.checkpoint.weights if loaded.checkpoint else None,
        prefix=loaded.checkpoint.prefix if loaded.checkpoint else None,
        hub=commits if files else watcher.hub_commits(),  # with no files in the spec, the factory has loaded them
    )


def notes_on(
    project: Project, survey: Survey, loaded: LoadedSource, frozen: Sequence[Finding], watcher: Watcher
) -> list[str]:
    return [
        *(loaded.checkpoint.notes if loaded.checkpoint else ()),
        *survey.notes,
        *_on_inputs(project, survey),
        *_on_source(project, survey, watcher),
        *_on_frozen_values(frozen),
        *_on_precision(survey.reference.model),
    ]


def _on_inputs(project: Project, survey: Survey) -> Iterator[str]:
    by_order = survey.call.binding.by_order
    if len(by_order) > 1:
        pairs = ", ".join(f"{parameter}={tensor}" for parameter, tensor in by_order.items())
        yield f"These inputs name no parameter, so they are passed by order: {pairs}."
    for name, (producer, _) in survey.reference.model.links.items():
        if project.spec.models[producer].has_own_code:
            shapes = np.array([case.inputs[name].shape for case in survey.cases])
            smallest, largest = shapes.min(0).tolist(), shapes.max(0).tolist()
            yield (
                f"'{name}' covers only the shapes that {producer}'s examples gave, {smallest} to {largest}. "
                "For others, give it a dtype and a shape beside 'from'."
            )


def _on_source(project: Project, survey: Survey, watcher: Watcher) -> Iterator[str]:
    source = project.spec.sources[str(survey.reference.model.source)]
    if source.is_program:
        yield "Compared with its source file, so any fault of the export which made that file is still there."
    names_weights = source.checkpoint or source.depends_on or not SOURCES[source.kind].runs_user_code
    has_weights = next(survey.call.module.parameters(), None) is not None
    if has_weights and not (names_weights or watcher.saw_data()):
        yield "Its source has no checkpoint and its factory read no file, so the weights may be untrained."


def _on_frozen_values(frozen: Sequence[Finding]) -> Iterator[str]:
    guarded = dict.fromkeys(finding.site.lines[0] for finding in frozen if finding.verdict is None)
    for line in guarded:
        yield (
            f"The export froze a Python value at {line}, so a request that needs another value fails with an error. "
            f'With accept_frozen: ["{line}"] it would get an answer, which may be wrong.'
        )
    if accepted := dict.fromkeys(finding.site.line for finding in frozen if finding.verdict == "accepted"):
        yield f"By accept_frozen, nothing guards what the export froze at {' and '.join(accepted)}."


def _on_precision(model: Model) -> Iterator[str]:
    if model.keep_fp32 and model.precision == "fp32":
        yield "keep_fp32 has no effect, since the precision is fp32."
    if widened := [name for name, tensor in model.inputs.items() if tensor.dtype == "bfloat16"]:
        yield f"Not every back end and client carries bfloat16, so these are sent as float32: {', '.join(widened)}."
