import subprocess
import sys

import pytest
import safetensors.torch
import torch

import triton_builder
from helpers import ask, levels

pytestmark = pytest.mark.examples


def test_the_served_answers_are_the_trained_ema_models(example, bucket):
    url = f"s3://{bucket.name}/denoiser"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, "--nproc-per-node=2", "train.py", url], cwd=example, check=True)
    answers = safetensors.torch.load_file(example / "checkpoints/answers.safetensors")
    spec, override = example / "builder.yaml", f"sources.denoiser.checkpoint={url}"
    report = triton_builder.build(spec, override, target="cpu", server="embedded")
    assert levels(report) == {"video_denoiser": "served", "image_denoiser": "served"}
    assert triton_builder.inspect(url).layout == "distributed, from 2 ranks"
    with triton_builder.serve(report.repository, server="embedded") as server:
        for kind in ("image", "video"):
            batch = {name: answers[f"{kind}/{name}"] for name in ("video", "noise", "given_frames")}
            (got,) = ask(server, f"{kind}_denoiser", "denoised", **batch, sigma=answers[f"{kind}/sigma"][:, None])
            assert torch.allclose(got, answers[f"{kind}/net_ema"], atol=1e-5)
            assert not torch.allclose(got, answers[f"{kind}/net"], atol=1e-2)
