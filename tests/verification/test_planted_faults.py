"""Tests the check as one tests a test suite: faults are planted in the answers of sound artifacts, and must be caught.

Each architecture is transformers' own, made small, with random weights. Run with -s to see the share and the misses.
"""

import numpy as np
import pytest
import yaml

from helpers import export
from triton_builder.core.runner import Runner
from triton_builder.verification.checking import Rejected
from triton_builder.verification.survey import Survey

pytestmark = pytest.mark.planted

LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = LAYERS | {"vocab_size": 200, "initializer_range": 0.1}
VISION = LAYERS | {"patch_size": 8, "initializer_range": 0.1}
IDS = {"input_ids": {"dtype": "int64", "shape": ["batch", "seq"], "range": [0, 199]}}
PIXELS = {"pixel_values": {"dtype": "float32", "shape": ["batch", 3, 32, 32], "range": [-2, 2]}}
WAVE = {"input_values": {"dtype": "float32", "shape": ["batch", "40 * seq"], "range": [-1, 1]}}
DIMS = {"batch": {"max": 4}, "seq": {"min": 4, "opt": 16, "max": 40}}
MOST_ROWS, ONE_SIZE = 4, 23
CONVOLUTIONS = {"conv_dim": [16, 16], "conv_kernel": [10, 4], "conv_stride": [5, 4], "num_conv_pos_embeddings": 16}

# By transformers' class: its config, its inputs, and what is made of its result `out`.
ARCHITECTURES = {
    "BertModel": (TEXT, IDS, "out.last_hidden_state, out.pooler_output"),
    "BertForTokenClassification": (TEXT | {"num_labels": 9}, IDS, "out.logits.softmax(-1)"),
    "BertForQuestionAnswering": (TEXT, IDS, "out.start_logits - 10000 * (input_ids % 3 == 0)"),
    "LlamaForCausalLM": (TEXT | {"use_cache": False}, IDS, "out.logits"),
    "GPT2LMHeadModel": (TEXT | {"use_cache": False}, IDS, "out.logits.log_softmax(-1)"),
    "ViTForImageClassification": (VISION | {"image_size": 32, "num_labels": 10}, PIXELS, "out.logits"),
    "ResNetModel": ({"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}, PIXELS, "out.last_hidden_state"),
    "YolosForObjectDetection": (
        # With smaller weights its answers to all images lie within 2%, and swapping them is within the tolerance.
        VISION | {"image_size": [32, 32], "num_labels": 5, "initializer_range": 0.25},
        PIXELS,
        "torch.cat([1920 * out.pred_boxes, out.logits.softmax(-1)], -1)",
    ),
    "Wav2Vec2ForCTC": (LAYERS | CONVOLUTIONS | {"num_conv_pos_embedding_groups": 4}, WAVE, "out.logits"),
}
SETTINGS = {
    "fp32": {"format": "torchscript"},
    "fp16": {"format": "onnx", "precision": "fp16", "keep_fp32": "auto"},
    "int8": {"format": "onnx", "precision": "int8", "keep_fp32": "auto"},
}
MODEL = """import torch, transformers

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        kind = transformers.{kind}
        self.net = kind(kind.config_class(**{config}))
        for weight in self.parameters():
            if weight.dim() > 1 and not weight.any():  # or all of a detector's queries would give one answer
                torch.nn.init.normal_(weight)

    def forward(self, {input}):
        out = self.net({input}{more})
        return {result}
"""


def at(index, change):
    def fault(answer):
        answer[index] = change(answer[index])
        return answer

    return fault


def among_the_small(change):
    """Changes only the values that are no pixels and no mask's."""
    return lambda answer: np.where(np.abs(answer) < 20, change(answer), answer)


def swap_two_channels(answer):
    answer[..., [-1, -2]] = answer[..., [-2, -1]]
    return answer


def spread(answer):
    return answer[np.abs(answer) < 20].std() if (np.abs(answer) < 20).any() else 0


FAULTS = {
    "scale": lambda answer: answer * 1.2,
    "scale of the small values": among_the_small(lambda answer: answer / 2),
    "scale of a channel": at(np.s_[..., -1], lambda channel: channel / 2),
    "sign of the small values": among_the_small(np.negative),
    "sign of a channel": at(np.s_[..., -2], np.negative),
    "order of two channels": swap_two_channels,
    "order of the rows": lambda answer: answer[::-1],
    "order of the positions": lambda answer: answer[:, ::-1],
    "shift by one position": lambda answer: np.roll(answer, 1, 1),
    "shift of the small values": among_the_small(lambda answer: answer + spread(answer)),
    "last row repeats the first": lambda answer: np.concatenate([answer[:-1], answer[:1]]),
    "first position is zero": at(np.s_[:, 0], np.zeros_like),
    "last position is zero": at(np.s_[:, -1], np.zeros_like),
    "one element is negated": lambda answer: at((-1,) * answer.ndim, np.negative)(answer),
}
# Each of these has the fault "scale of the small values", and only for such requests.
SIZES = {
    "at one row": lambda rows, seq: rows == 1,
    "at a full batch": lambda rows, seq: rows == MOST_ROWS,
    "at three rows": lambda rows, seq: rows == 3,
    "at the longest": lambda rows, seq: seq == DIMS["seq"]["max"],
    "at one length": lambda rows, seq: seq == ONE_SIZE,
}


class Faulty(Runner):
    def __init__(self, runner, output, fault, applies=lambda rows, seq: True):
        self._runner, self._output, self._fault, self._applies = runner, output, fault, applies

    def infer(self, inputs):
        outputs = self._runner.infer(inputs)
        ((name, array),) = inputs.items()
        seq = array.shape[1] // (40 if name in WAVE else 1)
        if self._applies(len(array), seq):
            answer = outputs[self._output]
            outputs[self._output] = np.array(self._fault(answer.copy()), answer.dtype)
        return outputs


def faulty_runners(survey, runner):
    for output in survey.example.outputs:
        for name, fault in FAULTS.items():
            yield f"{output}: {name}", Faulty(runner, output, fault)
        for name, applies in SIZES.items():
            if "seq" in survey.contract.dims or not name.endswith(("longest", "length")):
                yield f"{output}: {name}", Faulty(runner, output, FAULTS["scale of the small values"], applies)


def caught_in(folder, kind, precision):
    """Builds a model, and checks its artifact again with each fault. Returns whether each was caught."""
    config, inputs, result = ARCHITECTURES[kind]
    folder.mkdir()
    more = ", attention_mask=torch.ones_like(input_ids)" if inputs is IDS else ""
    code = MODEL.format(kind=kind, config=config, input=next(iter(inputs)), more=more, result=result)
    (folder / "model.py").write_text(code)
    model = {"source": "net", "inputs": inputs} | SETTINGS[precision]
    dims = {"batch": DIMS["batch"]} if inputs is PIXELS else DIMS
    spec = {"sources": {"net": {"factory": "model.py:Net"}}, "dims": dims, "models": {"m": model}}
    (folder / "builder.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    caught, check = {}, Survey.check

    def check_with_faults(survey, runners):
        verdict = check(survey, runners)
        for name, runner in faulty_runners(survey, *runners):
            try:
                check(survey, [runner])
            except Rejected as rejected:
                caught[f"{kind} in {precision}, {name}"] = rejected.code != "run"
            else:
                caught[f"{kind} in {precision}, {name}"] = False
        return verdict

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Survey, "check", check_with_faults)
        export(folder / "builder.yaml")
    return caught


@pytest.mark.parametrize("precision", SETTINGS)
def test_99_in_100_planted_faults_are_caught(tmp_path, precision):
    caught = {}
    for kind in ARCHITECTURES:
        if (kind, precision) != ("ResNetModel", "int8"):  # which has no linear layer
            caught |= caught_in(tmp_path / kind, kind, precision)
    missed = [name for name, was_caught in caught.items() if not was_caught]
    print(f"\n{precision}: {len(caught) - len(missed)} of {len(caught)} caught", *missed, sep="\n  missed: ")
    assert len(missed) <= len(caught) // 100, missed
