"""Turns a repository into a serving image, validates that image, and only then names and pushes it."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path

from triton_builder.core.arguments import ImageRuntime, require_choice
from triton_builder.core.errors import InputError, at, machine_errors
from triton_builder.core.gpu import Target
from triton_builder.core.manifest import Manifest
from triton_builder.core.runtime import numbers, release_of_image
from triton_builder.formats import FORMATS
from triton_builder.release.layers import image_labels, layer_members
from triton_builder.release.reports import ImageReport
from triton_builder.serving.api import settings as api_settings
from triton_builder.serving.api.with_triton import API_PORT
from triton_builder.serving.launchers.base import DEFAULT_TIMEOUT, Needs
from triton_builder.serving.launchers.choice import built_for_gpu, release_of
from triton_builder.serving.launchers.container import FinishedImage, with_requirements
from triton_builder.serving.launchers.embedded_backends import configs_for_image
from triton_builder.serving.replay import replay_on_launched
from triton_builder.serving.reports import reports_of
from triton_builder.serving.repository.publish import Repository
from triton_builder.serving.repository.safeguards import notes_on_strangers, require_target, whole_models
from triton_builder.serving.settings import API_FOLDER, has_task, server_environment, server_flags, serving_command
from triton_builder.system.cache.store import Cache, cache_folder
from triton_builder.system.containers.archives import write_archive
from triton_builder.system.containers.engine import Engine, asking_engine, connect
from triton_builder.system.containers.images import (
    Image,
    build_image,
    obtain_image,
    push_image,
    qualified,
    require_name,
)
from triton_builder.system.containers.lease import leased
from triton_builder.system.containers.recipes import DOCKERFILES, PYTHON_IMAGE, slim_image

log = logging.getLogger(__name__)


@machine_errors()
def image(
    repository: str | os.PathLike[str],
    tag: str,
    *,
    push: bool = False,
    runtime: ImageRuntime = "auto",
    base: str | None = None,
    target: Target = "auto",
    labels: Mapping[str, str] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> ImageReport:
    """Builds a serving image. An image that fails validation is removed, and `tag` is not moved."""
    require_choice("runtime", runtime, ImageRuntime)
    require_choice("target", target, Target)
    require_name(tag, digest_allowed=False)
    published, cache = Repository(Path(repository)), Cache(cache_folder())
    published.open()
    manifests = whole_models(published, cache.digests)
    require_target(manifests, target)
    gpus = built_for_gpu(manifests.values())
    slim = runtime == "slim" or (runtime == "auto" and not gpus)
    if slim and (names := [name for name, manifest in manifests.items() if manifest.needs_gpu]):
        raise InputError(f"{names[0]} needs a GPU, and the slim image has the CPU only", "Pass --runtime triton.")
    engine = connect()
    base = base or (PYTHON_IMAGE if slim else release_of(manifests.values()).server_image)
    name, version = qualified(tag)
    all_labels = image_labels(manifests, name.rpartition("/")[2], version, base) | dict(labels or {})
    server = _slim_server(engine, base, manifests) if slim else base
    obtain_image(engine, server, for_gpus=gpus)
    needs = [Needs.of(manifest) for manifest in manifests.values()]
    if has_task(manifests.values()):
        needs.append(Needs(gpu=False, python=True, requirements=api_settings.REQUIREMENTS))
    server = with_requirements(engine, server, needs)
    with leased(engine) as lease:
        built = _build(engine, lease.image_name, server, published.root, manifests, all_labels, cache)
        launcher = FinishedImage(engine, lease.image_name, gpus=gpus and not slim)
        with at(f"the image on {base}"):
            results = replay_on_launched(launcher, published.root, manifests, timeout)
        with asking_engine(f"name the image {tag}"):
            engine.api.tag(built["Id"], name, version, force=True)
    results = {model: served.model_copy(update={"image": tag}) for model, served in results.items()}
    return ImageReport(
        repository=published.root,
        models=reports_of(manifests, results),
        notes=notes_on_strangers(published, manifests, "left out"),
        tag=tag,
        image_id=built["Id"],
        digest=push_image(engine, tag) if push else None,
    )


def _slim_server(engine: Engine, base: str, manifests: Mapping[str, Manifest]) -> str:
    """Returns a slim server image with the runtimes that the models need, in the versions they were checked with."""

    def newest(package: str) -> str | None:
        users = [
            one
            for one in manifests.values()
            if one.format in FORMATS and FORMATS[one.format].runtime_package(one) == package
        ]
        return ".".join(map(str, max(numbers(one.tools[package])[:2] for one in users))) if users else None

    return slim_image(engine, base, torch=newest("torch"), onnxruntime=newest("onnxruntime"))


def _build(
    engine: Engine,
    name: str,
    server: str,
    root: Path,
    manifests: Mapping[str, Manifest],
    labels: Mapping[str, str],
    cache: Cache,
) -> Image:
    base = obtain_image(engine, server)["Config"]
    flags, configs = server_flags(manifests.values(), release_of_image(base)), configs_for_image(base, root)
    settings = [f"ENV {key}={value}" for key, value in server_environment(manifests.values()).items()]
    settings.append(f"CMD {json.dumps(serving_command(manifests.values(), flags))}")
    log.info("building the image, one layer per model")
    with cache.scratch() as scratch:
        layers = {f"{index}.tar": scratch / f"{index}.tar" for index in range(len(manifests))}
        for path, manifest in zip(layers.values(), manifests.values(), strict=True):
            config = {f"models/{name}/config.pbtxt": text for name, text in configs.items() if name == manifest.name}
            with path.open("wb") as file:
                write_archive(file, {**layer_members(root / manifest.name, manifest), **config})
        if has_task(manifests.values()):
            layers = {"api.tar": _api_layer(scratch / "api.tar"), **layers}
            settings.append(f"EXPOSE {API_PORT}")
        # COPY would give new folders the current time. An archive has its own times, so the digest is reproducible.
        added = [f"ADD {file} /" for file in layers]
        dockerfile = "\n".join([(DOCKERFILES / "serving.Dockerfile").read_text(), *added, *settings])
        return build_image(engine, name, {"Dockerfile": dockerfile.encode(), **layers}, {"BASE": server}, labels)


def _api_layer(path: Path) -> Path:
    code = sorted(Path(api_settings.__file__).parent.glob("*.py"))
    with path.open("wb") as file:
        write_archive(file, {f"{API_FOLDER.lstrip('/')}/{module.name}": module for module in code})
    return path
