"""What `tune` gains over TorchScript with no dynamic batching, at 32 tokens and concurrency 8."""

import functools
import math
import sys
from pathlib import Path

import triton_builder
from common import interleaved, judge, minilm_spec, parse_options, workspace


def throughput(repository: Path) -> float:
    (result,) = triton_builder.bench(repository, concurrency=[8], dims={"tokens": [32]}, max_seconds=10).results
    return result.throughput


def main() -> bool:
    options = parse_options(__doc__)
    with workspace() as folder:
        spec = minilm_spec(folder / "builder.yaml", options.target, format="torchscript", batching={"dynamic": False})
        report = triton_builder.tune(spec, concurrency=8, dims={"tokens": 32})
        for candidate in report.models[0].candidates:
            print(f"     {candidate.throughput:6.1f} rows/s  {candidate.label}  {candidate.reason or ''}")
        runs = {
            name: functools.partial(
                throughput, triton_builder.build(path, repository=folder / name, server="none").repository
            )
            for name, path in (("tuned", report.spec or spec), ("plain", spec))
        }
        return judge("tuned throughput", *interleaved(runs, options.repeats).values(), "rows/s", 2, math.inf)


if __name__ == "__main__":
    sys.exit(not main())
