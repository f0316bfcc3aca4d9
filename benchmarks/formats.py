"""One model in each format: the time to build and validate it, and its speed when served. It has no target."""

import functools
import statistics
from pathlib import Path

import triton_builder
from common import BUILDER, cost_of, interleaved, minilm_spec, parse_options, workspace

FORMATS = ("torchscript", "onnx", "aoti")
SIZES = {"tokens": [32]}


def latency_and_throughput(repository: Path) -> tuple[float, float]:
    alone, loaded = triton_builder.bench(repository, concurrency=[1, 8], dims=SIZES, max_seconds=6).results
    return alone.latency_ms.p50, loaded.throughput


def main() -> None:
    options = parse_options(__doc__)
    with workspace() as folder:
        seconds = {}
        for name in FORMATS:
            spec = minilm_spec(folder / f"{name}.yaml", options.target, format=name)
            seconds[name] = cost_of([*BUILDER, "build", spec, "--repository", name], folder).seconds
        runs = {name: functools.partial(latency_and_throughput, folder / name) for name in FORMATS}
        for name, figures in interleaved(runs, options.repeats).items():
            latency, throughput = map(statistics.median, zip(*figures, strict=True))
            print(f"     {name}: built in {seconds[name]:.0f} s, p50 {latency:.1f} ms, {throughput:.0f} rows/s")


if __name__ == "__main__":
    main()
