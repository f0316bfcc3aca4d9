"""Trains the network briefly with FSDP2 and an EMA, and uploads its distributed checkpoint. Run it with torchrun."""

import argparse
import copy
import os
from pathlib import Path
from typing import Any

import boto3
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from network import Denoiser
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard

SIZE, ROWS, EMA_DECAY = 16, 2, 0.8


def make_batch(kind: str) -> dict[str, Any]:
    """Clips of one colour each."""
    frames = 1 if kind == "image" else 5
    video = torch.randint(256, [ROWS, 3, 1, 1, 1], dtype=torch.uint8).repeat(1, 1, frames, SIZE, SIZE)
    given = (torch.arange(frames) < frames // 2).long().repeat(ROWS, 1)
    noise, sigma = torch.randn(video.shape), torch.rand(ROWS)
    return {"kind": kind, "video": video, "noise": noise, "sigma": sigma, "given_frames": given}


def train(steps: int) -> tuple[torch.nn.ModuleDict, torch.optim.Optimizer]:
    torch.manual_seed(0)
    net = Denoiser()
    nets = torch.nn.ModuleDict({"net": net, "net_ema": copy.deepcopy(net).requires_grad_(False)})
    for part in [part for one in nets.values() for part in (*one.blocks, one)]:
        fully_shard(part, mesh=dist.init_device_mesh("cpu", [dist.get_world_size()]))
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
    torch.manual_seed(1 + dist.get_rank())
    for step in range(steps):
        batch = make_batch("video" if step % 2 else "image")
        torch.nn.functional.mse_loss(net(batch), batch["video"] / 127.5 - 1).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for average, weight in zip(nets.net_ema.parameters(), net.parameters(), strict=True):
                average.lerp_(weight, 1 - EMA_DECAY)
    return nets, optimizer


@torch.no_grad()
def answers_of(nets: torch.nn.ModuleDict) -> dict[str, torch.Tensor]:
    """What the sharded networks say to one batch of each kind, to compare the served models with."""
    tensors = {}
    for kind in ("image", "video"):
        batch = make_batch(kind)
        answered = batch | {name: net(batch) for name, net in nets.items()}
        tensors |= {f"{kind}/{name}": value for name, value in answered.items() if name != "kind"}
    return tensors


def upload(run: Path, iteration: str, url: str) -> None:
    """The pointer goes last, so a build never finds half a checkpoint."""
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    s3 = boto3.client("s3")
    for file in [*sorted((run / iteration).glob("*/*")), run / "latest_checkpoint.txt"]:
        s3.upload_file(str(file), bucket, Path(prefix, file.relative_to(run)).as_posix())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="s3://BUCKET/PREFIX")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--run", type=Path, default=Path("checkpoints"), help="the local folder")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    nets, optimizer = train(options.steps)
    iteration = f"iter_{options.steps:09}"
    dcp.save(nets.state_dict(), checkpoint_id=options.run / iteration / "model")
    dcp.save(get_optimizer_state_dict(nets.net, optimizer), checkpoint_id=options.run / iteration / "optim")
    answers = answers_of(nets)
    if dist.get_rank() == 0:
        safetensors.torch.save_file(answers, options.run / "answers.safetensors")
        (options.run / "latest_checkpoint.txt").write_text(iteration)
        upload(options.run, iteration, options.url)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
    # A Gloo thread that frees a tensor while Python shuts down aborts the process (pytorch#190489).
    os._exit(0)
