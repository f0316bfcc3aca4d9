"""`init` finds a model's inputs, sizes and outputs by running it."""

import pytest
import torch
import transformers
import yaml

import triton_builder
from helpers import export, load, write_spec
from tiny_transformers import SIZES, save_model
from triton_builder import CheckError, InputError

VISION = SIZES | {"image_size": 16, "patch_size": 8}
STAGES = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8}


def drafted(folder):
    return yaml.safe_load(triton_builder.init(folder / "net", folder / "builder.yaml").spec.read_text())


@pytest.mark.parametrize(
    ("kind", "settings", "shapes", "outputs"),
    [
        (
            "YolosForObjectDetection",
            VISION | {"image_size": [16, 24]},
            {"pixel_values": [3, 16, 24]},
            ["logits", "pred_boxes"],
        ),
        ("TimesformerForVideoClassification", VISION | {"num_frames": 2}, {"pixel_values": [2, 3, 16, 16]}, ["logits"]),
        (
            "PatchTSTForPrediction",
            {"context_length": 8, "num_input_channels": 3},
            {"past_values": [8, 3]},
            ["prediction_outputs", "loc", "scale"],
        ),
        (
            "ParakeetForCTC",
            {"encoder_config": SIZES | {"subsampling_conv_channels": 4}},
            {"input_features": ["frames", 80], "attention_mask": ["frames"]},
            ["logits"],
        ),
        (
            "Wav2Vec2BertForCTC",
            SIZES | {"vocab_size": 9},
            {"input_features": ["frames", 160], "attention_mask": ["frames"]},
            ["logits"],
        ),
    ],
)
def test_inputs_and_outputs(tmp_path, kind, settings, shapes, outputs):
    save_model(tmp_path / "net", kind, **settings)
    model = drafted(tmp_path)["models"]["net"]
    assert ({name: one["shape"][1:] for name, one in model["inputs"].items()}, model["outputs"]) == (shapes, outputs)


def test_image_sizes_follow_a_processor_that_keeps_the_aspect(tmp_path):
    save_model(tmp_path / "net", "GLPNForDepthEstimation", transformers.GLPNImageProcessorPil(), **STAGES)
    assert drafted(tmp_path)["dims"]["width"] == {"min": 96, "opt": 640, "max": 1280, "step": 32}


def test_token_counts_that_the_model_fails_on_are_left_out(tmp_path):
    save_model(
        tmp_path / "net", "FunnelModel", vocab_size=20, block_sizes=[1, 1, 1], d_model=8, n_head=1, d_head=8, d_inner=8
    )
    assert 1 < drafted(tmp_path)["dims"]["tokens"]["min"] < 16


def test_two_towers_become_two_models(tmp_path):
    text = SIZES | {"vocab_size": 40, "max_position_embeddings": 8, "eos_token_id": 39, "bos_token_id": 1}
    model = save_model(tmp_path / "net", "CLIPModel", text_config=text, vision_config=VISION, projection_dim=4)
    assert list(drafted(tmp_path)["models"]) == ["net_text", "net_image"]
    ids, pixels = torch.tensor([[1, 5, 39]]), torch.randn(2, 3, 16, 16)
    texts, images = (load(export(tmp_path / "builder.yaml", f"net_{tower}")) for tower in ("text", "image"))
    cosines = images(pixels)[0] @ texts(ids, torch.ones_like(ids))[0].T
    assert torch.allclose(cosines * model.logit_scale.exp(), model(ids, pixels).logits_per_image, atol=1e-4)


def test_a_model_that_needs_more_is_refused_with_its_own_error(tmp_path):
    save_model(tmp_path / "net", "TimeSeriesTransformerForPrediction", prediction_length=4)
    with pytest.raises(InputError, match=r"does not run with past_values.*past_time_features"):
        drafted(tmp_path)


def test_an_answer_that_ties_decide_is_refused_with_that_cause(tmp_path):
    spec = write_spec(tmp_path, models={"m": {"format": "onnx"}})
    with (tmp_path / "model.py").open("a") as code:
        code.write("\nPlain.forward = lambda self, x: x.repeat(1, 1, 40).sign().topk(100).indices.float()\n")
    with pytest.raises(CheckError, match=r"rounding decides PyTorch's own answer.*\n.*topk is called at"):
        export(spec)
