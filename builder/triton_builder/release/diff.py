"""Sends the same requests to two repositories, deployments or servers, and says how the answers differ."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from triton_builder.core.arguments import PathLike, as_list, require_choice, require_file_name, require_positive
from triton_builder.core.cases import Case
from triton_builder.core.errors import InputError, at, machine_errors, suggest
from triton_builder.core.manifest import Manifest, called_by_clients
from triton_builder.core.s3_settings import s3_settings
from triton_builder.release.comparison import contracts
from triton_builder.release.comparison.answers import Pair, measured
from triton_builder.release.comparison.requests import Answer, answers_to, named, own_requests
from triton_builder.release.comparison.results import DiffReport, ModelChange
from triton_builder.release.sides import Launching, Side, opened
from triton_builder.serving.catalog import guessed_cases
from triton_builder.serving.client import Client, RequestFailed
from triton_builder.serving.launchers.base import DEFAULT_TIMEOUT
from triton_builder.serving.launchers.choice import ServerChoice
from triton_builder.serving.replay import as_served
from triton_builder.system.files import write_atomically
from triton_builder.system.row_files import Data, data_of
from triton_builder.system.saved import require_room_to_save

log = logging.getLogger(__name__)

TABLE_SIZES = (1000, 100, 10, 2)  # guessed indices are below the first of these that the old model takes


@dataclass
class _Comparison:
    old: Manifest
    new: Manifest
    cases: list[Case]  # none until the old model has been asked which guesses it takes
    notes: list[str] = field(default_factory=list)
    varying: list[str] = field(default_factory=list)  # outputs that differ between two answers of the old model
    old_answers: list[Answer] = field(default_factory=list)
    new_answers: list[Answer] = field(default_factory=list)


@machine_errors()
def diff(
    old: PathLike,
    new: PathLike,
    *,
    models: Sequence[str] = (),
    data: PathLike | None = None,
    column: str | None = None,
    tolerance: float | None = None,
    save: PathLike | None = None,
    server: ServerChoice = "auto",
    image: str | None = None,
    s3: Mapping[str, object] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> DiffReport:
    """A change beyond the tolerance does not raise: it is listed in `failures`."""
    require_choice("server", server, ServerChoice)
    require_positive(tolerance=[] if tolerance is None else [tolerance])
    if save:
        require_file_name(Path(save), ".json")
        require_room_to_save(DiffReport, Path(save), "diff")
    how, settings = Launching(server, image, timeout), s3_settings(s3)
    with opened(os.fspath(old), how, settings) as before, opened(os.fspath(new), how, settings) as after:
        changes = _changes(before, after, as_list(models), data_of(data, column), tolerance)
    report = DiffReport(old=os.fspath(old), new=os.fspath(new), models=changes, failures=list(_failures(changes)))
    if save:
        write_atomically(Path(save), report.model_dump_json(indent=2).encode())
    return report


def _changes(old: Side, new: Side, names: list[str], data: Data | None, tolerance: float | None) -> list[ModelChange]:
    was, now = called_by_clients(old.catalog.manifests), called_by_clients(new.catalog.manifests)
    unusable = old.catalog.unusable | new.catalog.unusable
    known = list(dict.fromkeys([*was, *now, *unusable]))
    for name in [name for name in names if name not in known]:
        raise InputError(f"neither side has a model '{name}'; {suggest(name, known)}")
    shared = [name for name in names or known if name in was and name in now]
    # Texts are for the tasks. The other models are still compared, on their recorded cases.
    tasks = [name for name in shared if was[name].task]
    given_data = shared if names or not tasks else tasks
    comparisons = {
        name: _Comparison(was[name], now[name], _requests(old, new, name, data if name in given_data else None))
        for name in shared
    }
    if comparisons:  # one after the other, so that the two never need memory at once
        with old.reach([one.old for one in comparisons.values()]) as client:
            for one in comparisons.values():
                _ask_old(one, client)
        with new.reach([one.new for one in comparisons.values()]) as client:
            for one in comparisons.values():
                log.info("%s: asking the new side", one.new.name)
                one.new_answers = answers_to(one.cases, client, as_served(one.new, client))
    changes = []
    for name in names or known:
        if name in comparisons:
            changes.append(_change(comparisons[name], _relabelled(old, new, name), tolerance))
        elif name in unusable:
            changes.append(ModelChange(name=name, status="not compared", notes=[f"{unusable[name].message}."]))
        else:
            changes.append(ModelChange(name=name, status="removed" if name in was else "added"))
    return changes


def _requests(old: Side, new: Side, name: str, data: Data | None) -> list[Case]:
    if data:
        with at(f"--data as requests for {name}, which --model can leave out"):
            return own_requests(old.catalog.manifests[name], data)
    for side in (old, new):
        if side.has_cases(manifest := side.catalog.manifests[name]):
            return named(side.catalog.cases(manifest), "recorded case")
    return []


def _ask_old(one: _Comparison, client: Client) -> None:
    log.info("%s: asking the old side", one.old.name)
    served = as_served(one.old, client)
    if one.cases:
        one.old_answers = answers_to(one.cases, client, served)
    else:
        one.notes.append("Neither side has recorded cases, so the requests were guessed. --data gives real ones.")
        for ids in TABLE_SIZES:
            one.cases = named(guessed_cases(one.old, ids), "guessed request")
            one.old_answers = answers_to(one.cases, client, served)
            if not any(isinstance(answer, RequestFailed) for answer in one.old_answers):
                break
    first, (again,) = one.old_answers[0], answers_to(one.cases[:1], client, served)
    if isinstance(first, dict) and isinstance(again, dict) and one.old.hand_written:
        outputs, _ = measured([Pair("", first, again)], one.old)
        one.varying = [output.name for output in outputs if not output.is_within_tolerance]


def _relabelled(old: Side, new: Side, name: str) -> list[str]:
    """The scores may be the same, while a client that asks for classes gets other names."""
    was, now = old.labels(name), new.labels(name)
    if was is None or now is None:
        return []
    return [f"the labels of '{output}' have changed" for output in was if was[output] != now.get(output)]


def _change(one: _Comparison, relabelled: list[str], tolerance: float | None) -> ModelChange:
    asked = list(zip(one.cases, one.old_answers, one.new_answers, strict=True))
    pairs = [Pair(case.why, old, new) for case, old, new in asked if isinstance(old, dict) and isinstance(new, dict)]
    breaks = [*contracts.losses(one.old, one.new), *relabelled]
    notes = list(one.notes)
    if lost := [(case, new) for case, old, new in asked if isinstance(old, dict) and isinstance(new, RequestFailed)]:
        breaks.append(
            f"{len(lost)} of {len(asked)} requests now fail, such as {lost[0][0].why}: {lost[0][1].message:.300}"
        )
    if refused := [old for _, old, _ in asked if isinstance(old, RequestFailed)]:
        notes.append(f"The old side fails on {len(refused)} of {len(asked)} requests: {refused[0].message:.300}")
    random = sorted({*one.varying, *one.old.random_outputs, *one.new.random_outputs})
    if random:
        notes.append(f"Not compared, since they differ from one answer to the next: {', '.join(random)}.")
    limit = tolerance or max(limit for side in (one.old, one.new) for limit in (side.tolerance, side.leeway or 0))
    judge = (one.old if one.new.hand_written else one.new).model_copy(
        update={"tolerance": limit, "leeway": None, "random_outputs": random}
    )
    outputs, moved = measured(pairs, judge)
    is_same = not breaks and all(output.is_within_tolerance for output in outputs)
    return ModelChange(
        name=one.old.name,
        status="changed" if not is_same else "same" if outputs else "not compared",
        tolerance=limit,
        requests=len(pairs),
        contract=list(contracts.changes(one.old, one.new)),
        breaks=breaks,
        outputs=outputs,
        moved_most=moved,
        notes=notes,
    )


def _failures(changes: Sequence[ModelChange]) -> Iterator[str]:
    for model in changes:
        if model.status == "removed":
            yield f"{model.name} is gone"
        elif model.status == "not compared":
            yield f"{model.name} could not be compared"
        yield from (f"{model.name}: {problem}" for problem in model.breaks)
        for output in [output for output in model.outputs if not output.is_within_tolerance]:
            yield f"{model.name}: beyond the tolerance of {model.tolerance:g}: {output}"
