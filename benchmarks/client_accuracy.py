"""`bench` against NVIDIA's perf_analyzer, on one server. It needs Debian's libb64-0d, and downloads the rest."""

import csv
import functools
import math
import os
import subprocess
import sys
from pathlib import Path

import triton_builder
from common import interleaved, judge, minilm_spec, parse_options, workspace, write_spec
from triton_builder.system.cache.store import cache_folder

PACKAGES = ["tritonclient==2.51.0", "nvidia-cuda-runtime-cu12"]  # later builds need a later glibc
TOKENS, PEAK_CONCURRENCY = 128, 16


def install_perf_analyzer() -> Path:
    folder = cache_folder() / "server/perf_analyzer"
    if not folder.exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, *PACKAGES], check=True
        )
    return folder


def perf_analyzer(home: Path, url: str, protocol: str, model: str, concurrency: int) -> tuple[float, float]:
    """Requests a second, and their median in ms."""
    program = next(path for path in home.rglob("perf_analyzer") if path.is_file())
    program.chmod(0o755)
    shapes = [f"--shape={name}:{TOKENS}" for name in ("input_ids", "attention_mask") if model == "minilm"]
    load = ["--concurrency-range", str(concurrency), "--measurement-interval=1000", "--stability-percentage=20"]
    load += ["--max-trials=60"]  # it gives no figure until its windows agree
    table = home / "result.csv"
    command = [program, "-m", model, "-u", url, "-i", protocol, "--input-data=zero", "-f", table, *shapes, *load]
    environment = os.environ | {"LD_LIBRARY_PATH": str(home / "nvidia/cuda_runtime/lib")}
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
    (row,) = csv.DictReader(table.read_text().splitlines())
    return float(row["Inferences/Second"]), float(row["p50 latency"]) / 1000


def bench(repository: Path, url: str, protocol: str, model: str, concurrency: int) -> tuple[float, float]:
    dims = {"tokens": [TOKENS]} if model == "minilm" else {}
    options = {"models": [model], "concurrency": [concurrency], "dims": dims, "max_seconds": 10}
    (result,) = triton_builder.bench(repository, url=f"{protocol}://{url}", **options).results
    return result.throughput, result.latency("p50")


def main() -> bool:
    options, home, verdicts = parse_options(__doc__), install_perf_analyzer(), []
    with workspace() as folder:
        trivial = {
            "sources": {"net": {"factory": "torch.nn:Tanh"}},
            "dims": {"batch": {"max": PEAK_CONCURRENCY}},
            "models": {
                "trivial": {
                    "source": "net",
                    "format": "onnx",
                    "inputs": {"x": {"dtype": "float32", "shape": ["batch", 4]}},
                }
            },
        }
        for spec in (minilm_spec(folder / "a.yaml", options.target), write_spec(folder / "b.yaml", trivial)):
            repository = triton_builder.build(spec, target=options.target, server="none").repository
        with triton_builder.serve(repository) as server:
            for protocol, url in (("grpc", server.grpc_url), ("http", server.http_url)):
                for model, concurrency in (("minilm", 1), ("trivial", PEAK_CONCURRENCY)):
                    runs = {
                        client.__name__: functools.partial(client, place, url, protocol, model, concurrency)
                        for client, place in ((bench, repository), (perf_analyzer, home))
                    }
                    # On shared cores the model's own time drifts by a third, and 10% is a narrow target.
                    figures = interleaved(runs, options.repeats * (3 if model == "minilm" else 1)).values()
                    rates, medians = ([[one[part] for one in each] for each in figures] for part in (0, 1))
                    if model == "minilm":
                        verdicts.append(judge(f"p50 over {protocol}", *medians, "ms", 0.9, 1.1))
                    else:
                        verdicts.append(judge(f"peak rate over {protocol}", *rates, "requests/s", 0.7, math.inf))
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
