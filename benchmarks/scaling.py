"""Ten times the models, ten times the weights, and two jobs. On a perceptron of 13 MB, whose size can be chosen."""

import functools
import sys
from pathlib import Path

from common import (
    BUILDER,
    Cost,
    cost_of,
    interleaved,
    judge,
    parse_options,
    seconds_and_megabytes,
    workspace,
    write_spec,
)

WIDTH, LAYERS = 1024, 3
FACTORY = f"""
import torch

def perceptron(layers, seed):
    torch.manual_seed(seed)
    pairs = [(torch.nn.Linear({WIDTH}, {WIDTH}), torch.nn.Tanh()) for _ in range(layers)]
    return torch.nn.Sequential(*(part for pair in pairs for part in pair))
"""


def build(folder: Path, target: str, models: int, layers: int, jobs: int = 1) -> Cost:
    """Each model has a source of its own, which is the slowest way to have many."""
    names = [f"net{index}" for index in range(models)]
    inputs = {"x": {"dtype": "float32", "shape": ["batch", WIDTH]}}
    spec = {
        "target": target,
        "sources": {
            name: {"factory": "model.py:perceptron", "args": {"layers": layers, "seed": seed}}
            for seed, name in enumerate(names)
        },
        "dims": {"batch": {"min": 1, "opt": 2, "max": 8}},
        "models": {name: {"source": name, "format": "onnx", "inputs": inputs} for name in names},
    }
    flags = ["--server=none", "--no-cache", f"--jobs={jobs}"]
    return cost_of([*BUILDER, "build", write_spec(folder / "builder.yaml", spec), *flags], folder)


def main() -> bool:
    options = parse_options(__doc__)
    with workspace() as folder:
        (folder / "model.py").write_text(FACTORY)
        sizes = {"one": (1, LAYERS), "models": (10, LAYERS), "weights": (1, 10 * LAYERS)}
        sizes |= {"one job": (4, LAYERS, 1), "two jobs": (4, LAYERS, 2)}
        runs = {name: functools.partial(build, folder, options.target, *size) for name, size in sizes.items()}
        seconds, megabytes = seconds_and_megabytes(interleaved(runs, options.repeats))
    verdicts = [
        judge("10x the models", seconds["models"], seconds["one"], "s", 0, 11),
        judge("their peak memory", megabytes["models"], megabytes["one"], "MB", 0, 1.2),
        judge("10x the weights", seconds["weights"], seconds["one"], "s", 0, 11),
        judge("four models with --jobs 2", seconds["two jobs"], seconds["one job"], "s", 0, 0.7),
    ]
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
