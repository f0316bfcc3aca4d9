"""What several test modules share."""

import contextlib
import os
import re
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import safetensors.torch
import torch
import yaml
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as pb

import zoo
from triton_builder.core.s3_settings import S3
from triton_builder.formats import load_project
from triton_builder.pipeline.keys import keys_of
from triton_builder.pipeline.lookup import Caches, state_of
from triton_builder.pipeline.tasks import Policy
from triton_builder.pipeline.worker.builder import ModelBuilder
from triton_builder.pipeline.worker.job import WorkerJob
from triton_builder.serving.client import Endpoint, GrpcClient
from triton_builder.sources.checkpoints.formats import open_checkpoint
from triton_builder.sources.checkpoints.matching import load_strictly
from triton_builder.sources.fetcher import Fetcher
from triton_builder.sources.fetching import with_files
from triton_builder.spec.sources import SourceSpec
from triton_builder.system.cache.store import Cache, cache_folder
from triton_builder.system.cache.watcher import Watcher

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "triton_builder"]
X = {"dtype": "float32", "shape": ["batch", "seq", 8]}
ROW = {"dtype": "float32", "shape": ["batch"]}
MASKED_INPUTS = {"x": X, "t": ROW, "mask": {"dtype": "bool", "shape": ["batch", "seq"]}}
DIMS = {"batch": {"min": 1, "opt": 2, "max": 4}, "seq": {"min": 4, "opt": 16, "max": 64, "step": 2}}
CODEC_MODELS = {
    "encoder": {
        "module": "encoder",
        "inputs": {"signal": {"dtype": "float32", "shape": ["batch", 3, "seq"]}},
        "outputs": ["latent"],
    },
    "decoder": {
        "method": "decode",
        "format": "tensorrt",
        "inputs": {"latent": {"from": "encoder.latent"}, "gain": ROW},
    },
}


def save_weights(folder, factory, seed=7):
    torch.manual_seed(seed)
    module = getattr(zoo, factory)().eval()
    safetensors.torch.save_model(module, str(folder / f"{factory}.safetensors"))
    return module


def write_spec(folder, factory="Plain", models=None, **top):
    """Write a project. A model's `source` names a class of the zoo."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(zoo.__file__, folder / "model.py")
    defaults = {"source": factory, "format": "torchscript", "inputs": {"x": X}}
    models = {name: defaults | model for name, model in (models or {"m": {}}).items()}
    sources = {}
    for source in sorted({model["source"] for model in models.values()}):
        save_weights(folder, source)
        sources[source] = {"factory": f"model.py:{source}", "checkpoint": f"{source}.safetensors"}
    spec = {"target": "cpu", "sources": sources, "dims": DIMS, "models": models} | top
    (folder / "builder.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    return folder / "builder.yaml"


def export(spec, name="m", gpu=None):
    """What a worker does, in this process, which has imported torch already."""
    project, cache = load_project(spec), Cache(spec.parent / "cache")
    project = with_files(project, [name], cache)
    with cache.scratch() as scratch, contextlib.chdir(project.folder):
        keys = {name: keys_of(project, name, gpu, cache)}
        job = WorkerJob(project, keys, gpu, Policy(reuse=False), cache.folder, scratch)
        job.stage_code()
        return ModelBuilder(job, Unwatched(cache.folder, [])).build(name).result


def cached_entry(spec, cache, *overrides, shared=None):
    """Of the model `m`, without building one. Otherwise the reason why there is none, if there is a reason."""
    project = with_files(load_project(spec, overrides), ["m"], cache)
    keys, state = keys_of(project, "m", None, cache), state_of(project, "m", cache)
    return Caches(cache, shared).find("m", keys, state)


class Unwatched(Watcher):
    def facts(self, state):
        return {}


def load(entry):
    """An entry's artifact as a function of tensors, with none of the package's code."""
    folder = entry.folder / "artifact"
    if (folder / "model.pt").exists():
        module = torch.jit.load(folder / "model.pt")
        return lambda *xs: result if isinstance(result := module(*xs), tuple) else (result,)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    names = [value.name for value in session.get_inputs()]
    return lambda *xs: [
        torch.from_numpy(y) for y in session.run(None, {n: x.numpy() for n, x in zip(names, xs, strict=True)})
    ]


def run(*arguments, cwd=None, **env):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True, timeout=600)


def config_of(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), pb.ModelConfig())


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def statuses(report):
    return {model.name: model.status for model in report.models}


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def running(processes):
    def is_running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if is_running(process)]


def write_files_of(page, folder):
    """The code blocks that name a file in their first line."""
    for text, name in re.findall(r"```\w+\n(# (\S+\.(?:py|yaml))\n.*?)```", (ROOT / page).read_text(), re.DOTALL):
        (folder / name).write_text(text)


def write_readme_example(folder):
    write_files_of("README.md", folder)
    torch.save(runpy.run_path(str(folder / "model.py"))["Classifier"](classes=10).state_dict(), folder / "weights.pt")


def locate(place, base=None, freshness="check", cache=None, **s3):
    fetcher = Fetcher(Path(base or "."), S3(**s3), Cache(cache or cache_folder()), freshness)
    return fetcher.locate(str(place))


def load_into(module, path, **keys):
    """Load a checkpoint as a source with these keys would."""
    source = SourceSpec(factory="unused.py:Net", checkpoint=str(path), **keys)
    return load_strictly(module, open_checkpoint(locate(path), allow_pickle=source.allow_pickle), source)


def same_weights(one, other):
    pairs = zip(one.state_dict().values(), other.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def prefixed(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


def levels(report):
    return {model.name: model.level for model in report.models}


def ask(server, model, *outputs, **inputs):
    """A served model's answers, as tensors where they are numbers."""
    arrays = {name: np.asarray(value) for name, value in inputs.items()}
    with contextlib.closing(GrpcClient(Endpoint(server.grpc_url, 120))) as client:
        answers = client.infer(model, 1, arrays, list(outputs))
    return [answers[name] if answers[name].dtype == object else torch.tensor(answers[name]) for name in outputs]
