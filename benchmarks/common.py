"""What the benchmarks share: the model, the way a command is timed, and how a ratio is judged."""

import argparse
import compileall
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil
import yaml

import triton_builder
from triton_builder.serving.client import Endpoint, GrpcClient
from triton_builder.system.cache.store import cache_folder

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BUILDER = [sys.executable, "-m", "triton_builder"]
Figure = TypeVar("Figure")


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int


def parse_options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--target", choices=["cpu", "gpu"], default="cpu")
    return parser.parse_args()


@contextmanager
def workspace() -> Iterator[Path]:
    """With a build cache of its own, which keeps the downloaded server."""
    compileall.compile_dir(triton_builder.__path__[0], quiet=1)  # as pip does; an editable install may never
    (servers := cache_folder() / "server").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cache").mkdir()
        Path(folder, "cache/server").symlink_to(servers)
        os.environ["TRITON_BUILDER_CACHE"] = f"{folder}/cache"
        yield Path(folder)


def write_spec(path: Path, spec: Mapping[str, object]) -> Path:
    path.write_text(yaml.safe_dump(dict(spec), sort_keys=False))
    return path


def minilm_spec(path: Path, target: str, revision: str = "main", **keys: object) -> Path:
    """As `init` writes it, with mean pooling."""
    ids = {"dtype": "int64", "shape": ["batch", "tokens"]}
    inputs = {"input_ids": ids | {"range": [0, 30521]}, "attention_mask": ids | {"mask": "attention"}}
    spec = {
        "target": target,
        "sources": {"minilm": {"huggingface": f"{MINILM}@{revision}", "args": {"pooling": "mean"}}},
        "dims": {"batch": {"min": 1, "opt": 2, "max": 8}, "tokens": {"min": 1, "opt": 32, "max": 256}},
        "models": {"minilm": {"source": "minilm", "format": "onnx", "inputs": inputs, "outputs": ["embedding"]} | keys},
    }
    return write_spec(path, spec)


def built(model: str, folder: Path, target: str, precision: str = "fp32", *overrides: str) -> Path:
    """Returns the repository of the spec that `init` writes, with every model in this precision."""
    spec = triton_builder.init(model, folder / model / precision / "builder.yaml").spec
    keys = [f"models.{name}.precision={precision}" for name in yaml.safe_load(spec.read_text())["models"]]
    return triton_builder.build(spec, [*keys, *overrides], target=target).repository


@contextmanager
def served(repository: Path) -> Iterator[GrpcClient]:
    with triton_builder.serve(repository) as server, closing(GrpcClient(Endpoint(server.grpc_url, 600))) as client:
        yield client


def rates(runs: Mapping[str, Callable[[], object]], work: float, repeats: int) -> dict[str, list[float]]:
    """Returns each run's `work` a second, after one run to warm up."""

    def rate(run: Callable[[], object]) -> float:
        time.sleep(0.5)  # the idle threads of the runtime before it spin for a while
        start = time.perf_counter()
        run()
        return work / (time.perf_counter() - start)

    found = interleaved({name: functools.partial(rate, run) for name, run in runs.items()}, 1 + repeats)
    return {name: each[1:] for name, each in found.items()}


def cost_of(command: Sequence[object], cwd: Path) -> Cost:
    """Memory is the command's peak plus that of its largest worker, though the two do not come at the same time."""
    peaks: dict[int, int] = {}
    ended = threading.Event()

    def look_at(pid: int) -> None:
        """Not through psutil, whose search of all processes would take a part of a core from the command."""
        with suppress(OSError, IndexError):
            peaks[pid] = 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
            for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
                look_at(int(child))

    def watch(pid: int) -> None:
        while not ended.wait(0.05):
            look_at(pid)

    start = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        threading.Thread(target=watch, args=[process.pid], daemon=True).start()
        said = process.communicate()[0]
    ended.set()
    if process.returncode:
        sys.exit(said.decode())
    return Cost(time.perf_counter() - start, peaks.pop(process.pid, 0) + max(peaks.values(), default=0))


def interleaved(runs: Mapping[str, Callable[[], Figure]], repeats: int) -> dict[str, list[Figure]]:
    """In turn, so that a machine which drifts affects all alike."""
    rounds = [{name: run() for name, run in runs.items()} for _ in range(repeats)]
    return {name: [one[name] for one in rounds] for name in runs}


def seconds_and_megabytes(costs: Mapping[str, Sequence[Cost]]) -> tuple[dict[str, list[float]], dict[str, list[float]]]:
    seconds = {name: [cost.seconds for cost in each] for name, each in costs.items()}
    return seconds, {name: [cost.peak_bytes / 1e6 for cost in each] for name, each in costs.items()}


def resident_bytes() -> int:
    """Of all processes that this one has started. Memory that they share counts once."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


@contextmanager
def sampling_memory(every: float) -> Iterator[list[int]]:
    """Yields a list that gets `resident_bytes` every so many seconds."""
    samples, ended = [resident_bytes()], threading.Event()

    def sample() -> None:
        while not ended.wait(every):
            samples.append(resident_bytes())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield samples
    finally:
        ended.set()
        sampler.join()


def judge(what: str, ours: Sequence[float], theirs: Sequence[float], unit: str, low: float, high: float) -> bool:
    mine, other = statistics.median(ours), statistics.median(theirs)
    holds = low <= mine / other <= high
    target = f"at least {low}x" if high == float("inf") else f"{low}x to {high}x" if low else f"at most {high}x"
    print(
        f"{'ok  ' if holds else 'MISS'} {what}: {mine:.4g} against {other:.4g} {unit}, {mine / other:.3g}x ({target})",
        flush=True,
    )
    return holds


def show_limit(alone: Sequence[float], theirs: Sequence[float], unit: str) -> None:
    """Prints the ratio that a task would reach if all but its ONNX graphs took no time."""
    limit = statistics.median(alone)
    print(f"     the graph alone: {limit:.4g} {unit}, {limit / statistics.median(theirs):.3g}x", flush=True)
