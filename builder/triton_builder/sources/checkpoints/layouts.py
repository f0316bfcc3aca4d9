"""Finds the files that make up the checkpoint at a path. Only those are downloaded, and only those cause a rebuild."""

import json
import logging
import posixpath
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from triton_builder.core.errors import InputError, abridge, suggest
from triton_builder.sources.checkpoints.keys import EMA_WORD
from triton_builder.system.digests import Digests, digest_of
from triton_builder.system.storage.located import Located
from triton_builder.system.storage.store import Disk, Store

log = logging.getLogger(__name__)

METADATA, INDEX, LATEST = ".metadata", ".index.json", "latest_checkpoint.txt"
WEIGHTS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".jit", ".onnx", ".nemo", ".pt2", ".pth.tar", INDEX)
HUB_NAMES = [
    name + index
    for name in (
        "model.safetensors",
        "diffusion_pytorch_model.safetensors",
        "pytorch_model.bin",
        "adapter_model.safetensors",
    )
    for index in ("", INDEX)
]
MODEL_FOLDERS = ("model/", "pytorch_model_fsdp_0/")
RUN_FOLDER = re.compile(r"(checkpoints?|lightning_logs|onnx|(checkpoint[-_])?(final|last|latest|best)\w*)/")
NOT_WEIGHTS = re.compile(r"(training_args|optimizer|scheduler|rng_state|scaler)\b")
ONE_OF_SEVERAL = re.compile(r"-\d+-of-0*([2-9]|[1-9]\d+)\.\w+$")
STEP_FOLDER = re.compile(r"(iter|iteration|step|global_step|epoch|checkpoint|ckpt|version)[-_=]?(\d+)/")
LFS_POINTER = b"version https://git-lfs"
MOST_STEPS = 8
Beside = Callable[[Store, str], dict[str, Path]]  # fetches further files of a folder, and returns them by name


def locate(store: Store, path: str, digests: Digests, *, beside: Beside | None = None) -> Located:
    """Fetches and digests a checkpoint's files."""
    main, file = _main_file(store, path)
    folder, name = posixpath.split(main)
    origin = store.origin(folder if name == METADATA else main)
    if main != path:
        log.info("the checkpoint is %s", origin)
    files = {name: file} | _fetch_all(store, folder, _parts(store, folder, name, file))
    files |= beside(store, folder) if beside else {}
    sums = {}
    for part, local in files.items():
        require_content(store.origin(posixpath.join(folder, part)), local)
        sums[part] = digests.file(local)
    return Located(
        origin=origin,
        main=name,
        files=files,
        sha256=str(sums[name]) if len(sums) == 1 else digest_of(sums),
        hub=store.commits(),
        downloads=[] if isinstance(store, Disk) else list(files.values()),
    )


def fetch_present(store: Store, folder: str, names: Iterable[str]) -> dict[str, Path]:
    return {name: file for name in names if (file := store.fetch(posixpath.join(folder, name)))}


def _main_file(store: Store, path: str) -> tuple[str, Path]:
    for _ in range(MOST_STEPS):
        _refuse_lone_shard(store, path)
        if file := store.fetch(path):
            return path, file
        if not (names := store.names(path)):
            folder, name = posixpath.split(path)
            others = [other.rstrip("/") for other in store.names(folder)]
            hint = f"; {suggest(name, others, limit=8)}" if others else ""
            fix = "For a model on the Hub, write hf://ORG/NAME." if path.count("/") == 1 and not others else ""
            raise InputError(f"{store.origin(path)} does not exist{hint}", fix)
        path = posixpath.join(path, _step_into(store, path, names).rstrip("/"))
    raise InputError(f"{store.origin(path)}: its {LATEST} leads in a circle")


def _step_into(store: Store, folder: str, names: list[str]) -> str:
    """Returns the next entry on the way from a run's folder to an iteration's, the model's, and its main file."""
    if METADATA in names:
        return METADATA
    if any(name.endswith(".distcp") for name in names):
        raise InputError(
            f"{store.origin(folder)} has shards of a distributed checkpoint, but no {METADATA}",
            "That file is written last and is hidden: the save did not finish, or a copy left it out.",
        )
    if LATEST in names and (pointer := store.fetch(posixpath.join(folder, LATEST))):
        return posixpath.basename(pointer.read_text(errors="replace").strip().rstrip("/")) or "."
    files = [name for name in names if name.endswith(WEIGHTS) and not NOT_WEIGHTS.match(name)]
    choices = _choices(names, [name for name in files if not ONE_OF_SEVERAL.search(name)])
    if len(choices) == 1:
        return choices[0]
    if choices:
        raise InputError(f"{store.origin(folder)} holds several checkpoints: {abridge(choices)}", "Name one of them.")
    if files:
        raise InputError(f"{store.origin(folder)} has shards, but not their index, *{INDEX}", "Copy the whole folder.")
    raise InputError(f"{store.origin(folder)} holds no checkpoint, only: {abridge(names)}", "Name its file or folder.")


def _choices(names: list[str], files: list[str]) -> list[str]:
    """Returns every entry that could be the checkpoint. Guessing between them could publish an early checkpoint."""
    if usual := next((name for name in HUB_NAMES if name in names), None):
        return [usual, *(name for name in files if EMA_WORD.search(name))]
    if parts := [name for name in MODEL_FOLDERS if name in names]:
        return parts
    steps = [found for name in names if (found := STEP_FOLDER.fullmatch(name))]
    latest = {found[1]: found[0] for found in sorted(steps, key=lambda found: int(found[2]))}
    return [*files, *latest.values(), *(name for name in names if RUN_FOLDER.fullmatch(name))]


def final_folder(store: Store, path: str) -> str:
    """Returns the folder that holds the weights, without downloading them."""
    for _ in range(MOST_STEPS):
        if not (names := store.names(path)) or not (step := _step_into(store, path, names)).endswith("/"):
            break
        path = posixpath.join(path, step.rstrip("/"))
    return path


def _refuse_lone_shard(store: Store, path: str) -> None:
    if path.endswith(".distcp"):
        raise InputError(f"{store.origin(path)} is one rank's shard of a distributed checkpoint", "Name its folder.")
    if ONE_OF_SEVERAL.search(path):
        raise InputError(f"{store.origin(path)} is one shard of several", "Name its folder, which holds the index.")


def _parts(store: Store, folder: str, name: str, file: Path) -> list[str]:
    """Returns the shards or external data files that belong to the main file."""
    if name == METADATA:
        return [other for other in store.names(folder) if other.endswith(".distcp")]
    if name.endswith(".onnx"):
        data = re.compile(re.escape(name.removesuffix(".onnx")) + r"(\.onnx)?[._](data|bin|weights)(_?\d+)?")
        return [other for other in store.names(folder) if data.fullmatch(other)]
    if not name.endswith(INDEX):
        return []
    origin = store.origin(posixpath.join(folder, name))
    require_content(origin, file)
    shards = sorted(set(read_index(origin, file).values()))
    if strays := [shard for shard in shards if posixpath.isabs(shard) or ".." in shard.split("/")]:
        raise InputError(f"{origin} names a shard outside its folder, {strays[0]}")
    return shards


def read_index(origin: str, file: Path) -> dict[str, str]:
    """Reads an index of shards, and maps each key to its shard."""
    try:
        return {key: str(shard) for key, shard in json.loads(file.read_bytes())["weight_map"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{origin} is not a whole index of shards", "Copy or download it again.") from error


def _fetch_all(store: Store, folder: str, names: Iterable[str]) -> dict[str, Path]:
    files = {name: store.fetch(posixpath.join(folder, name)) for name in names}
    if lost := [name for name, file in files.items() if file is None]:
        raise InputError(f"{store.origin(folder)} has lost a shard: {abridge(lost)}", "Copy the whole folder again.")
    return {name: file for name, file in files.items() if file}


def require_content(origin: str, file: Path) -> None:
    try:
        with file.open("rb") as stream:
            head = stream.read(len(LFS_POINTER))
    except OSError as error:
        raise InputError(f"{origin} cannot be read: {error.strerror}") from error
    if head == LFS_POINTER:
        raise InputError(f"{origin} is a Git LFS pointer, not the file itself", "Run git lfs pull in its repository.")
