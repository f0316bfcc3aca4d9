"""`lint` on ten times the models: perceptrons, half in ONNX and half in TorchScript."""

import functools
import shutil
import sys
import time
from pathlib import Path

import torch

import triton_builder
from common import interleaved, judge, parse_options, workspace

WIDTH = 256
CONFIG = f"""
max_batch_size: 8
input {{ name: "input" data_type: TYPE_FP32 dims: {WIDTH} }}
output {{ name: "output" data_type: TYPE_FP32 dims: {WIDTH} }}
dynamic_batching {{}}
"""


def write_originals(folder: Path) -> None:
    module = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh()).eval()
    example = (torch.ones(2, WIDTH),)
    for backend in ("onnxruntime", "pytorch"):
        (folder / backend / "1").mkdir(parents=True)
        (folder / backend / "config.pbtxt").write_text(f'backend: "{backend}"{CONFIG}')
    torch.jit.trace(module, example).save(folder / "pytorch/1/model.pt")
    axes = {"input": {0: "rows"}, "output": {0: "rows"}}
    names = {"input_names": ["input"], "output_names": ["output"], "dynamic_axes": axes}
    torch.onnx.export(module, example, folder / "onnxruntime/1/model.onnx", dynamo=False, **names)


def seconds_to_lint(repository: Path) -> float:
    """In this process, so that the time to start does not hide the growth."""
    start = time.perf_counter()
    report = triton_builder.lint(repository)
    if report.findings or report.not_examined:
        sys.exit(f"the models were not found sound: {report}")
    return time.perf_counter() - start


def main() -> bool:
    options = parse_options(__doc__)
    with workspace() as folder:
        write_originals(folder / "originals")
        runs = {}
        for count in (10, 100):
            for index in range(count // 2):
                for original in (folder / "originals").iterdir():
                    shutil.copytree(original, folder / str(count) / f"{original.name}_{index}")
            runs[str(count)] = functools.partial(seconds_to_lint, folder / str(count))
        seconds = interleaved(runs, options.repeats)
    return judge("lint, 10x the models", seconds["100"], seconds["10"], "s", 0, 12)


if __name__ == "__main__":
    sys.exit(not main())
