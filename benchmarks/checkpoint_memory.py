"""How much memory it takes, beyond the model itself, to load the EMA weights of a 2 GB training checkpoint."""

import multiprocessing
import re
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from triton_builder.core.s3_settings import S3
from triton_builder.sources.checkpoints.formats import open_checkpoint
from triton_builder.sources.checkpoints.matching import load_strictly
from triton_builder.sources.fetcher import Fetcher
from triton_builder.spec.sources import SourceSpec
from triton_builder.system.cache.store import Cache

LAYERS, WIDTH, TARGET = 30, 2048, 1.3
PARTS = {"net": 1.0, "net_ema": 2.0, "optimizer.exp_avg": 3.0, "optimizer.exp_avg_sq": 4.0}  # and each one's value


def network() -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))


def write_checkpoints(folder: Path) -> dict[str, Path]:
    weights = network().state_dict()
    state = {f"{part}.{key}": torch.full_like(weights[key], value) for part, value in PARTS.items() for key in weights}
    paths = {"torch.save": folder / "w.pt", "safetensors": folder / "w.safetensors", "distributed": folder / "model"}
    torch.save(state, paths["torch.save"])
    safetensors.torch.save_file(state, paths["safetensors"])
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, checkpoint_id=paths["distributed"], no_dist=True)
    return paths


def kernel_says(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def extra_bytes(path: Path) -> tuple[int, int]:
    """The peak of resident memory above what the model took, mapped pages included; and the weights' size."""
    module = network()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = kernel_says("VmRSS")
    located = Fetcher(path.parent, S3(), Cache(path.parent / "cache")).locate(path.name)
    load_strictly(module, open_checkpoint(located), SourceSpec(factory="net.py:network", checkpoint=path.name))
    peak = kernel_says("VmHWM")
    assert all((weight == PARTS["net_ema"]).all() for weight in module.parameters())
    return peak - before, sum(weight.nbytes for weight in module.parameters())


def main() -> int:
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        for layout, path in write_checkpoints(Path(folder)).items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                extra, weights = fresh.submit(extra_bytes, path).result()
            ratios.append(extra / weights)
            sizes = f"{extra / 1e6:.0f} MB for {weights / 1e6:.0f} MB of {len(PARTS) * weights / 1e9:.1f} GB"
            print(f"{layout:12} {sizes}: {ratios[-1]:.2f}x (target: at most {TARGET}x)")
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
