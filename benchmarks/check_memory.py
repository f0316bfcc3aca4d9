"""The peak memory of a build, beside that of one eager run at the largest sizes, for a two-layer convolution."""

import sys

from common import BUILDER, cost_of, parse_options, workspace, write_spec

TARGET = 1.3
MODEL = """import torch
from torch import nn

def network():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1))

if __name__ == "__main__":
    with torch.no_grad():
        network()(torch.randn(32, 3, 1024, 1024))
"""


def main() -> int:
    options, ratios = parse_options(__doc__), []
    side = {"min": 32, "opt": 256, "max": 1024}
    with workspace() as folder:
        (folder / "model.py").write_text(MODEL)
        eager = cost_of([sys.executable, "model.py"], folder).peak_bytes
        for form in ("torchscript", "onnx"):
            inputs = {"x": {"dtype": "float32", "shape": ["batch", 3, "height", "width"]}}
            spec = {
                "target": options.target,
                "sources": {"net": {"factory": "model.py:network"}},
                "dims": {"batch": {"min": 1, "opt": 4, "max": 32}, "height": side, "width": side},
                "models": {"net": {"source": "net", "format": form, "inputs": inputs}},
            }
            build = cost_of([*BUILDER, "build", write_spec(folder / "builder.yaml", spec), "--server", "none"], folder)
            ratios.append(build.peak_bytes / eager)
            sizes = f"{build.peak_bytes / 1e6:.0f} MB in {build.seconds:.0f} s, and {eager / 1e6:.0f} MB for one run"
            print(f"{form:12} {sizes}: {ratios[-1]:.2f}x (target: at most {TARGET}x)")
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
