"""Cache keys: everything that is known about a model before any of the user's code runs."""

from triton_builder.core.errors import InputError
from triton_builder.core.gpu import Gpu
from triton_builder.formats.python.files import files_of
from triton_builder.spec.project import Project
from triton_builder.spec.schema import SERVING_KEYS, Model
from triton_builder.spec.sources import FILE_KEYS, LOADING_KEYS
from triton_builder.system.cache.store import Cache
from triton_builder.system.digests import digest_of

EAGER_KEYS = {"module", "method", "inputs", "constants", "outputs", "examples", "batch_axis"}


def key_of(project: Project, name: str, gpu: Gpu | None, cache: Cache) -> str:
    section = project.section(name)
    if isinstance(section, Model):
        settings = section.model_dump(exclude=SERVING_KEYS | {"source", "dims", "profiles", "export_as"})
        limits = None if section.format == "torchscript" else [project.release.onnx_ir, project.release.onnx_opset]
        what: object = [_eager(project, name, cache), settings, limits]
    else:
        what = {step: _eager(project, step, cache) for step in section.steps}
    checks = [project.dims(name), project.profiles(name), project.tolerance(name), project.spec.seed]
    return digest_of([what, checks, gpu, project.is_plan(name) and project.gpu_type, cache.tool_digest])


def _eager(project: Project, name: str, cache: Cache) -> object:
    """What decides a model's answers in PyTorch. A decoder depends on this much of its encoder, and no more."""
    model = project.spec.models[name]
    producers = [_eager(project, producer, cache) for producer, _ in model.links.values()]
    what = [model.source and _source(project, model.source, cache), model.model_dump(include=EAGER_KEYS), producers]
    if model.format == "python":
        files = {file: cache.digests.file(path) for file, path in files_of(project, name).items()}
        called = {other: [_eager(project, other, cache), project.dims(other)] for other in model.calls}
        batching = [project.spec.models[other].batching.enabled for other in (name, *model.calls)]
        what += [name, files, model.config, called, batching]  # its code sees all of these
    return what


def _source(project: Project, name: str, cache: Cache) -> object:
    source, digests = project.spec.sources[name], []
    for written in source.depends_on:
        if (digest := cache.digests.tree(project.path(written))) is None:
            raise InputError(
                f"sources.{name}.depends_on: {written} does not exist or cannot be read",
                f"Paths are relative to {project.folder}.",
            )
        digests.append(digest)
    files = {key: [found.origin, found.sha256] for key in FILE_KEYS if (found := project.located.get((name, key)))}
    files |= {key: [place] for key in FILE_KEYS if (place := project.pinned.get((name, key)))}
    return [source.model_dump(include={"factory", "args", *LOADING_KEYS}), sorted(files.items()), digests]
