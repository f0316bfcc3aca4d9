"""Repositories as people write them by hand."""

import warnings

import torch


def tensor(side, name, dtype="FP32", dims="4", more=""):
    return f'{side} {{ name: "{name}" data_type: TYPE_{dtype} dims: [{dims}] {more} }}\n'


def step(model, inputs, outputs):
    maps = [("input_map", inputs), ("output_map", outputs)]
    pairs = [f'{side} {{ key: "{key}" value: "{value}" }}' for side, one in maps for key, value in one.items()]
    return f'  step {{ model_name: "{model}" model_version: -1 {" ".join(pairs)} }}\n'


CPU = "instance_group { kind: KIND_CPU }\n"
CONFIGS = {
    "encoder": 'name: "encoder"\nplatform: "onnxruntime_onnx"\nmax_batch_size: 8\n'
    + tensor("input", "frames", dims="-1, 4")
    + tensor("output", "embedding")
    + "instance_group { count: 2 }\ndynamic_batching { max_queue_delay_microseconds: 300 }\n",
    "classifier": 'platform: "pytorch_libtorch"\nmax_batch_size: 8\n'
    + tensor("input", "IN__0")
    + tensor("output", "LOGITS__0", dims="3")
    + CPU,
    "pipeline": 'platform: "ensemble"\nmax_batch_size: 8\n'
    + tensor("input", "SOUND", dims="-1, 4")
    + tensor("output", "CLASSES", dims="3")
    + "ensemble_scheduling {\n"
    + step("encoder", {"frames": "SOUND"}, {"embedding": "between"})
    + step("classifier", {"IN__0": "between"}, {"LOGITS__0": "CLASSES"})
    + "}\n",
}


class Pooling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(4, 4)

    def forward(self, frames):
        return self.project(frames).tanh().mean(1)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def add_model(root, name, config):
    (root / name / "1").mkdir(parents=True)
    (root / name / "config.pbtxt").write_text(config)
    return root / name / "1"


def save_onnx(module, file, inputs, output, axes):
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": list(inputs), "output_names": [output], "dynamic_axes": axes}
        torch.onnx.export(module, tuple(inputs.values()), file, dynamo=False, **names)


def save_encoder(module, file):
    axes = {"frames": {0: "rows", 1: "time"}, "embedding": {0: "rows"}}
    save_onnx(module, file, {"frames": torch.ones(2, 6, 4)}, "embedding", axes)


def write_repository(root, seed=0):
    """An ONNX model, a TorchScript model, and an ensemble of the two."""
    torch.manual_seed(seed)
    versions = {name: add_model(root, name, config) for name, config in CONFIGS.items()}
    save_encoder(Pooling(), versions["encoder"] / "model.onnx")
    torch.jit.trace(torch.nn.Linear(4, 3).eval(), torch.ones(2, 4)).save(versions["classifier"] / "model.pt")
    (versions["pipeline"] / ".keep").touch()
    return root


def edit(root, model, old, new):
    """With no old text, it appends the new."""
    file = root / model / "config.pbtxt"
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new, 1) if old else text + new)
