"""The cache key of each step: all that is known about its inputs before any of the user's code runs.

Each key includes the one before it, so a change reruns its own step and those that follow.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from triton_builder.core.errors import InputError
from triton_builder.core.gpu import Gpu
from triton_builder.formats import export_format
from triton_builder.formats.onnx import Onnx
from triton_builder.formats.python.files import files_of
from triton_builder.pipeline.gpu_runtime import gpu_runtime_version
from triton_builder.spec.project import Project
from triton_builder.spec.schema import SERVING_KEYS
from triton_builder.spec.sources import LOADING_KEYS
from triton_builder.system.cache.store import Cache
from triton_builder.system.digests import digest_of

EAGER_KEYS = {"module", "method", "inputs", "constants", "outputs", "examples", "batch_axis", "state"}
FORMAT_KEYS = {"format", "opset", "external_data", "tf32", "profiles", "tensorrt"}  # each format says which it uses
# Every other key of a model decides its export, so a new key cannot be forgotten.
NOT_EXPORTED = SERVING_KEYS | FORMAT_KEYS | EAGER_KEYS | {"source", "dims", "tolerance", "accept_frozen", "export_as"}
NOT_EXPORTED |= {"labels", "calibration", "calibration_column", "accept_special_error"}
# The parts of this package that each step runs.
EXPORT_CODE = ("core/", "spec/", "sources/", "formats/", "system/", "pipeline/worker/", "verification/traces/")
CHECK_CODE = (*EXPORT_CODE, "verification/")
TASK_CODE = (*CHECK_CODE, "tasks/", "serving/repository/gatherer.py")


@dataclass(frozen=True)
class Keys:
    export: str | None  # None for a model with no such step
    compile: str | None
    check: str
    parts: Mapping[str, str]  # a short digest of each input, by the name that a message gives it


def keys_of(project: Project, name: str, gpu: Gpu | None, cache: Cache) -> Keys:
    """Returns a model's cache keys."""
    dims, parts = project.dims(name), dict[str, str]()

    def chained(before: str | None, inputs: Mapping[str, object]) -> str:
        for part, value in inputs.items():
            parts[part] = digest_of([parts.get(part), value])[:8]
        return digest_of([before, sorted(inputs.items(), key=lambda item: item[0])])

    common = {"seed": project.spec.seed, "the target": gpu}
    tolerance = {"tolerance": project.tolerance(name)}
    checked: dict[str, object] = {"dims": dims, **tolerance, "triton-builder": cache.code_digest(*CHECK_CODE)}
    if steps := project.steps(name):
        names = project.section(name).model_dump_json(include={"inputs", "outputs"})
        each = {step: _eager(project, step, cache) for step in steps}
        return Keys(None, None, chained(None, {"a step": each, "its tensors": names, **common, **checked}), parts)
    if name in project.spec.tasks:
        return Keys(None, None, chained(None, _task(project, name, cache) | common | tolerance), parts)
    model = project.spec.models[name]
    checked["recorded requests"] = [_requests(project, name, folder, cache) for folder in model.request_folders]
    checked["labels"] = [model.labels, _data(project, name, cache)]
    if gpu and model.format == Onnx.name:  # the watcher does not see a library in the cache
        checked["ONNX Runtime"] = gpu_runtime_version(project.release)
    if gpu:  # it is checked on each device that may serve it
        checked["instances"] = model.instances.device
    if model.has_front:
        checked["batching.pad"] = [model.batching.pad, cache.code_digest("serving/front/")]
    checked["criteria"] = project.criteria(name)
    checked["calibration"] = [_calibration(project, name, data, cache) for data in project.calibration_of(name)]
    task = project.task_read_by(name)
    checked["its task"] = _task(project, task, cache) if task else None
    what = _eager(project, name, cache) | model.model_dump(exclude=NOT_EXPORTED) | common
    if (form := export_format(project, name)) is None:
        return Keys(None, None, chained(None, what | checked), parts)
    what |= {"dims": dims, "calibration": model.is_calibrated, "triton-builder": cache.code_digest(*EXPORT_CODE)}
    export = chained(None, what | dict(form.export_settings(model, project.release)))
    profiles = {"profiles": form.profiles(model, dims)} if form.builds_plans else {}
    compiled = None
    if (settings := form.compile_settings(model)) is not None:
        compiled = chained(export, {**settings, **profiles, "gpus": project.gpu_type})
    checked |= model.model_dump(include={"format", "tf32", "accept_frozen", "accept_special_error"})
    check = chained(compiled or export, checked)
    return Keys(export, compiled, check, parts)


def _eager(project: Project, name: str, cache: Cache) -> dict[str, object]:
    """Returns the inputs that determine a model's PyTorch outputs. Models that it feeds depend only on these."""
    model = project.spec.models[name]
    what: dict[str, object] = model.model_dump(include=EAGER_KEYS)
    what |= {"the state's layout": [vars(one) for one in project.state(name)]} if model.state else {}
    what |= _source(project, model.source, cache) if model.source else {}
    what["a model that feeds it"] = [_eager(project, producer, cache) for producer, _ in model.links.values()]
    if model.has_own_code:  # a Python model's code can see all of these
        what["its code"] = [name, {file: cache.digests.file(path) for file, path in files_of(project, name).items()}]
        what["config"] = [model.config, model.decoupled]
        what["batching"] = [project.spec.models[other].batching.enabled for other in (name, *model.calls)]
        what["a model that it calls"] = {one: [_eager(project, one, cache), project.dims(one)] for one in model.calls}
    return what


def _data(project: Project, name: str, cache: Cache) -> dict[str, str | None]:
    files = {written: cache.digests.file(project.path(written)) for written in project.data_files(name)}
    for written in [written for written, digest in files.items() if digest is None]:
        key = "'examples'" if written in getattr(project.spec.tasks.get(name), "examples", ()) else "'labels'"
        raise InputError(
            f"{name}: there is no file {written}, which {key} names", f"Paths are relative to {project.folder}."
        )
    return files


def _task(project: Project, name: str, cache: Cache) -> dict[str, object]:
    task, processor = project.spec.tasks[name], project.located.get((name, "processor"))
    models = {one: project.spec.models[one].precision for one in project.needs(name)}
    return task.model_dump(exclude=SERVING_KEYS | {"tolerance"}) | {
        "its name": name,
        "its model's criteria": project.criteria(task.model),
        "processor": processor and processor.sha256,
        "labels": project.spec.models[task.model].labels,
        "example files": _data(project, name, cache),
        "a model that it calls": {one: [_eager(project, one, cache), project.dims(one), models[one]] for one in models},
        "triton-builder": cache.code_digest(*TASK_CODE),
    }


def _calibration(project: Project, name: str, data: str, cache: Cache) -> object:
    if (digest := cache.digests.tree(project.path(data))) is None:
        raise InputError(
            f"models.{name}.calibration: {data} does not exist or cannot be read",
            f"Paths are relative to {project.folder}.",
        )
    return [data, digest, project.spec.models[name].calibration_column]


def _requests(project: Project, name: str, folder: str, cache: Cache) -> str | None:
    if not project.path(folder).is_dir():
        raise InputError(
            f"models.{name}.examples: there is no folder {folder}",
            f"Give FILE.py:NAME, .safetensors or .npz files, or a folder of requests, relative to {project.folder}.",
        )
    return cache.digests.tree(project.path(folder))


def _source(project: Project, name: str, cache: Cache) -> dict[str, object]:
    source, digests = project.spec.sources[name], []
    for written in source.depends_on:
        if (digest := cache.digests.tree(project.path(written))) is None:
            raise InputError(
                f"sources.{name}.depends_on: {written} does not exist or cannot be read",
                f"Paths are relative to {project.folder}.",
            )
        digests.append(digest)
    files = {key: [found.origin, found.sha256] for key, found in project.files_of(name).items()}
    files |= {key: [place] for (owner, key), place in project.pinned.items() if owner == name}
    settings = source.model_dump(include={"factory", "args", *LOADING_KEYS})
    return {"source": settings, "the checkpoint": sorted(files.items()), "depends_on": digests}


def changed_parts(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Returns the names of the key parts that changed. If the format did, only that: formats have different parts."""
    changed = [part for part, digest in new.items() if old.get(part, digest) != digest]
    return ["format"] if "format" in changed else changed
