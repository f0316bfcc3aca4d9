"""On diffusers' AutoencoderKLCosmos at a small size, with a checkpoint in the trainer's layout."""

import json
import runpy

import pytest
import torch

import triton_builder
from helpers import ask, levels, prefixed, run

pytestmark = pytest.mark.examples

SMALL = {
    "encoder_block_out_channels": [8, 16, 16, 16],
    "decode_block_out_channels": [16, 16, 16, 16],
    "num_layers": 1,
    "patch_size": 2,
    "temporal_compression_ratio": 4,
}
OVERRIDES = [
    "sources.tokenizer.factory=adapter.py:diffusers",
    f"sources.tokenizer.args={json.dumps(SMALL)}",
    *(f"dims.{side}={{min: 32, opt: 48, max: 96, step: 16}}" for side in ("height", "width")),
]


@pytest.fixture(scope="module")
def tokenizers(example):
    make = runpy.run_path(str(example / "adapter.py"))["diffusers"]
    regular, ema = (make(**SMALL).eval().requires_grad_(False) for _ in range(2))
    state = {key: value for key, value in prefixed("network.", regular.network).items() if "patcher" not in key}
    state |= {f"ema.network-{key.replace('.', '-')}": value for key, value in ema.network.named_parameters()}
    (example / "checkpoints").mkdir()
    torch.save({"model": state, "optimizer": {}, "iteration": 10**6}, example / "checkpoints/iter_001000000.pt")
    return {"reg": regular, "ema": ema}


def test_images_and_video_make_the_round_trip(example, tokenizers):
    report = triton_builder.build(
        example / "builder.yaml", OVERRIDES, target="cpu", server="embedded", only="roundtrip"
    )
    assert levels(report) == dict.fromkeys(["encoder", "decoder", "roundtrip"], "served")
    ema = tokenizers["ema"]
    with triton_builder.serve(report.repository, server="embedded") as server:
        for frames in (1, 13):
            video = torch.randint(256, [2, 3, frames, 64, 80], dtype=torch.uint8)
            (latent,) = ask(server, "encoder", "latent", video=video)
            assert latent.shape == (2, 16, frames // 4 + 1, 8, 10)
            assert torch.allclose(latent, ema.encode(video), atol=1e-4)
            (back,) = ask(server, "roundtrip", "reconstruction", video=video)
            assert (back.shape, back.dtype) == (video.shape, torch.uint8)
            assert (back.int() - ema.decode(latent)).abs().max() <= 1


def test_loose_files_have_the_names_and_results_that_cosmos_expects(example, tokenizers):
    assert run("export", *OVERRIDES, "--only=enc", "--only=dec", "--only=autoencoder", cwd=example).returncode == 0
    regular = [*OVERRIDES, "sources.tokenizer.weights=regular"]
    triton_builder.export(example / "builder.yaml", regular, output=example / "exported", only="autoencoder")
    files = {path.name.removeprefix("iter_001000000_"): torch.jit.load(path) for path in example.glob("exported/*")}
    assert sorted(files) == ["dec.jit", "ema.jit", "enc.jit", "reg.jit"]
    for frames in (1, 5):
        video = torch.rand(1, 3, frames, 32, 64) * 2 - 1
        (latent,) = files["enc.jit"](video)[:-1]
        assert torch.allclose(files["dec.jit"](latent), files["ema.jit"](video), atol=1e-5)
        for weights, tokenizer in tokenizers.items():
            assert torch.allclose(files[f"{weights}.jit"](video), tokenizer.network(video).sample, atol=1e-5)
