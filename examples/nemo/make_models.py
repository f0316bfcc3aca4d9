"""Saves tiny Conformer models with random weights into a folder: ctc.nemo, rnnt.nemo and streaming.nemo."""

import string
import sys
from pathlib import Path

from nemo.collections.asr.models import EncDecCTCModel, EncDecRNNTModel
from omegaconf import OmegaConf

LETTERS, WIDTH = list(f" {string.ascii_lowercase}"), 32
MODULES = "nemo.collections.asr.modules"
STREAMING = {
    "att_context_size": [8, 3],
    "att_context_style": "chunked_limited",
    "causal_downsampling": True,
    "conv_context_size": "causal",
    "conv_norm_type": "layer_norm",
}


def shared(**encoder: object) -> dict:
    sizes = {"feat_in": 80, "n_layers": 2, "d_model": WIDTH, "n_heads": 2, "conv_kernel_size": 5}
    return {
        "labels": LETTERS,
        "sample_rate": 16_000,
        "preprocessor": {"_target_": f"{MODULES}.AudioToMelSpectrogramPreprocessor", "features": 80, "normalize": "NA"},
        "encoder": {"_target_": f"{MODULES}.ConformerEncoder", **sizes, **encoder},
    }


def ctc(**encoder: object) -> EncDecCTCModel:
    head = {"_target_": f"{MODULES}.ConvASRDecoder", "feat_in": WIDTH, "num_classes": -1, "vocabulary": LETTERS}
    return EncDecCTCModel(OmegaConf.create(shared(**encoder) | {"decoder": head}))


def rnnt(**encoder: object) -> EncDecRNNTModel:
    parts = {
        "model_defaults": {"enc_hidden": WIDTH, "pred_hidden": 16},
        "decoder": {"_target_": f"{MODULES}.RNNTDecoder", "prednet": {"pred_hidden": 16, "pred_rnn_layers": 2}},
        "joint": {"_target_": f"{MODULES}.RNNTJoint", "jointnet": {"joint_hidden": 16, "activation": "relu"}},
        "decoding": {"strategy": "greedy", "greedy": {}},
        "loss": {"loss_name": "pytorch"},
    }
    return EncDecRNNTModel(OmegaConf.create(shared(**encoder) | parts))


def save_all(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, model in {"ctc": ctc(), "rnnt": rnnt(), "streaming": ctc(**STREAMING)}.items():
        model.save_to(str(folder / f"{name}.nemo"))


if __name__ == "__main__":
    save_all(Path(sys.argv[1]))
