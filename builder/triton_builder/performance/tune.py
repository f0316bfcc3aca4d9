"""Finds each model's highest-throughput settings within its tolerance and the latency budget."""

import dataclasses
import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from triton_builder.core.arguments import as_list, require_choice, require_file_name, require_positive
from triton_builder.core.contract import BATCH, Dim, ExportFormatName, Precision
from triton_builder.core.errors import InputError, machine_errors, suggest
from triton_builder.core.gpu import Target
from triton_builder.formats import builds_plans, load_project
from triton_builder.performance import tuning
from triton_builder.performance.measurement.measurement import Load
from triton_builder.performance.measurement.results import Interrupted, Percentile
from triton_builder.performance.tuning.overlay import read_overlay, write_overlay, written_out
from triton_builder.performance.tuning.results import Tuned, TuneReport
from triton_builder.performance.tuning.search import Space, search
from triton_builder.performance.tuning.trial import Trials
from triton_builder.pipeline.gpu_runtime import install_gpu_runtime
from triton_builder.pipeline.prerequisites import needs_on_server
from triton_builder.serving.launchers.base import DEFAULT_TIMEOUT
from triton_builder.serving.launchers.choice import ServerChoice, choose_launcher
from triton_builder.sources.fetching import with_files
from triton_builder.spec.project import Project
from triton_builder.system.cache.locking import using_cache
from triton_builder.system.cache.store import Cache, cache_folder
from triton_builder.system.files import write_atomically
from triton_builder.system.hardware import choose_gpu
from triton_builder.system.row_files import data_of
from triton_builder.system.saved import require_room_to_save

log = logging.getLogger(__name__)

SECONDS_PER_CANDIDATE = 10
_FORM = "{format} {precision}"


@machine_errors()
@using_cache()
def tune(
    spec: str | os.PathLike[str] = "builder.yaml",
    overrides: Sequence[str] = (),
    *,
    models: Sequence[str] = (),
    concurrency: int = 8,
    batch: int | None = None,
    dims: Mapping[str, int] | None = None,
    data: str | os.PathLike[str] | None = None,
    column: str | None = None,
    latency_budget: float | None = None,
    percentile: Percentile = "p95",
    time_limit: float = 600,
    window: float = 1.0,
    formats: Sequence[ExportFormatName] = (),
    precisions: Sequence[Precision] = (),
    output: str | os.PathLike[str] | None = None,
    save: str | os.PathLike[str] | None = None,
    target: Target | None = None,
    server: ServerChoice = "auto",
    image: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> TuneReport:
    """Tunes a spec's models, and publishes nothing. A model with no candidate in budget is listed in `failures`."""
    deadline = time.monotonic() + time_limit
    require_choice("server", server, ServerChoice)
    require_choice("target", target or "auto", Target)
    require_choice("percentile", percentile, Percentile)
    for form in as_list(formats):
        require_choice("format", form, ExportFormatName)
    for precision in as_list(precisions):
        require_choice("precision", precision, Precision)
    require_positive(concurrency=[concurrency], time_limit=[time_limit], window=[window])
    path, cache = Path(spec), Cache(cache_folder())
    project = load_project(path, as_list(overrides))
    sizes = {dim: [size] for dim, size in ({**(dims or {})} | ({BATCH: batch} if batch else {})).items()}
    gpu = choose_gpu(target or project.spec.target)
    launcher = choose_launcher(server, cache.folder, project.release, image=image, gpus=gpu is not None)
    names = _chosen(project, as_list(models), list(sizes))
    requests = data_of(data, column)
    if requests and not project.spec.tasks.keys() & names.values():
        raise InputError("--data drives tasks only", "Give a tensor model sizes with --dim.")
    overlay = Path(output) if output else path.with_suffix(".tuned.yaml")
    earlier = read_overlay(overlay, path)
    if save:
        require_file_name(Path(save), ".json")
        require_room_to_save(TuneReport, Path(save), "tune")
    driven = project.select(list(names.values()))
    launcher.require_meets({name: needs_on_server(project, name, on_gpu=gpu is not None) for name in driven})
    project = with_files(project, list(names), cache)
    if gpu:  # candidates are built offline
        install_gpu_runtime(project.release, cache)
    load = Load(concurrency=concurrency, window=window, max_seconds=SECONDS_PER_CANDIDATE * window)
    spaces = {
        name: _space(project, name, driver, sizes, concurrency, formats, precisions, on_gpu=gpu is not None)
        for name, driver in names.items()
    }
    tuned: list[Tuned] = []
    interrupted = False
    for index, (name, space) in enumerate(spaces.items()):
        turn_ends = time.monotonic() + (deadline - time.monotonic()) / (len(names) - index)
        with cache.scratch() as scratch, _only_candidates_logged():
            trials = Trials(
                spec=path,
                overrides=as_list(overrides),
                project=project,
                name=name,
                driver=names[name],
                data=requests,
                repository=scratch / "models",
                target="gpu" if gpu else "cpu",
                launcher=launcher,
                sizes=sizes,
                load=load,
                budget=latency_budget,
                percentile=percentile,
                timeout=timeout,
            )
            try:
                tuned.append(search(space, trials, turn_ends))
            except KeyboardInterrupt:  # before this model's first measurement
                if not tuned:
                    raise
                interrupted = True
        if interrupted := interrupted or tuned[-1].interrupted:
            break
    winners = {one.model: one.candidates[one.winner].settings for one in tuned if one.winner is not None}
    if better := {name: written_out(project.spec.models[name], keys) for name, keys in winners.items() if keys}:
        write_overlay(overlay, path, earlier | better, [_remark(one, percentile) for one in tuned if one.winner])
    failures = [f"{one.model}: no candidate is right and within the budget" for one in tuned if one.winner is None]
    report = TuneReport(
        server=launcher.kind,
        latency_budget=latency_budget,
        percentile=percentile,
        models=tuned,
        spec=overlay if better else None,
        overrides=as_list(overrides),
        failures=failures,
        interrupted=interrupted,
    )
    if save:
        write_atomically(Path(save), report.as_json())
    if interrupted:
        raise Interrupted(report)
    return report


def _space(
    project: Project,
    name: str,
    driver: str,
    sizes: Mapping[str, Sequence[int]],
    concurrency: int,
    formats: Sequence[str],
    precisions: Sequence[str],
    *,
    on_gpu: bool,
) -> Space:
    model, program, dims = project.spec.models[name], project.program_of(name), project.dims(name)
    space = Space(
        model=model,
        on_gpu=on_gpu,
        from_onnx=program is not None and program.is_onnx,
        concurrency=concurrency,
        formats=formats,
        precisions=precisions,
        is_program=program is not None,
        is_behind_task=driver != name,
        sends_opt_shape=_sends_opt_shape(dims, sizes, is_behind_task=driver != name),
        dims=dims,
    )
    if not model.has_own_code and not any(space.variants()):
        every = dataclasses.replace(space, formats=(), precisions=()).variants()
        raise InputError(
            f"--formats and --precisions leave no candidate for {name} on a {'GPU' if on_gpu else 'CPU'}",
            f"There are: {', '.join(_FORM.format_map(variant) for variant in every)}.",
        )
    if builds_plans(project, name) and not on_gpu:
        log.warning("%s is a TensorRT model, tuned here for CPUs: the winner may be another format", name)
    return space


def _chosen(project: Project, models: Sequence[str], dims: Sequence[str]) -> dict[str, str]:
    """Returns the models to tune, each with what is sent the requests: itself, or a task that calls it."""
    tasks = project.spec.tasks
    for name in [name for name in models if name not in {*project.spec.models, *tasks}]:
        hint = (
            f"name {' or '.join(project.needs(name))}" if name in project.names else suggest(name, project.spec.models)
        )
        raise InputError(f"'{name}' is not among the spec's models; {hint}")
    asked = models or [*project.spec.models, *(tasks if set(dims) <= {BATCH} else ())]
    driven = {tasks[name].model if name in tasks else name: name for name in asked}
    known = {
        dim: None for name, driver in driven.items() for dim in (project.dims(name) if name == driver else [BATCH])
    }
    for dim in [dim for dim in dims if dim not in known]:
        raise InputError(f"no model has the dim '{dim}'; {suggest(dim, known)}")
    return driven


def _remark(tuned: Tuned, percentile: Percentile) -> str:
    own, best = tuned.candidates[0], tuned.candidates[tuned.winner or 0]
    assert best.result is not None
    speed = f"{best.throughput:.4g} rows/s against {own.throughput:.4g}"
    return (
        f"{best.result.label}: {speed}, {percentile} {best.result.latency(percentile):.4g} ms, error {best.error:.2g}."
    )


@contextmanager
def _only_candidates_logged() -> Iterator[None]:
    """Shows each candidate's build steps as updates of its progress line, not as steps of their own."""

    def demote(record: logging.LogRecord) -> bool:
        if hasattr(record, "step"):  # a count such as [2/3], which would stay in front of the next candidate
            return False
        if record.levelno == logging.INFO and not record.name.startswith(f"{tuning.__name__}."):
            record.update = True
        return True

    handlers = list(logging.getLogger("triton_builder").handlers)
    for handler in handlers:
        handler.addFilter(demote)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(demote)


def _sends_opt_shape(dims: Mapping[str, Dim], sizes: Mapping[str, Sequence[int]], *, is_behind_task: bool) -> bool:
    varying = {name: dim for name, dim in dims.items() if name != BATCH and dim.min < dim.max}
    if is_behind_task:  # its texts and files have any length
        return not varying
    return all(list(sizes.get(name, [dim.opt])) == [dim.opt] for name, dim in varying.items())
