"""Every format gives the saved weights, none runs code, and each kind of damage has its own error."""

import argparse
import collections
import json
import os
import pathlib
import pickle
import random

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import triton_builder
import zoo
from helpers import load_into, prefixed, same_weights
from triton_builder import InputError


def save_sharded(module, folder, index="model.safetensors.index.json", save=safetensors.torch.save_file):
    state, suffix = module.state_dict(), index.split(".")[1]
    shards = {key: f"model-{number + 1:05}-of-{len(state):05}.{suffix}" for number, key in enumerate(state)}
    for key, name in shards.items():
        save({key: state[key].clone()}, folder / name)
    (folder / index).write_text(json.dumps({"weight_map": shards}))
    return folder


def saver(arrange, name="w.pt", **options):
    def save(module, folder):
        torch.save(arrange(module), folder / name, **options)
        return folder / name

    return save


def save_hub_folder(module, folder):
    safetensors.torch.save_model(module, str(folder / "model.safetensors"))
    torch.save({"stale": torch.zeros(1)}, folder / "pytorch_model.bin")
    return folder


def save_distributed(module, folder):
    dcp.save({"model": module.state_dict(), "step": 3}, checkpoint_id=folder / "dcp", no_dist=True)
    return folder / "dcp"


def save_torchscript(module, folder):
    torch.jit.script(module).save(folder / "w.jit")
    return folder / "w.jit"


def lightning(module):
    optimizer = torch.optim.Adam(module.parameters())
    for weight in module.parameters():
        optimizer.state[weight] = {"exp_avg": torch.zeros_like(weight)}
    settings = argparse.Namespace(data=pathlib.Path("/data"), mean=np.zeros(3), tags={"a"}, raw=b"\xff")
    return {
        "pytorch-lightning_version": "2.4.0",
        "state_dict": prefixed("model.", module),
        "optimizer_states": [optimizer.state_dict()],
        "hyper_parameters": collections.defaultdict(list, args=settings, device=torch.device("cpu"), act=torch.relu),
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.5)}},
    }


SAVERS = {
    "flat": saver(lambda module: module.state_dict()),
    "legacy": saver(lightning, "w.pth", _use_new_zipfile_serialization=False),
    "protocol 4": saver(lightning, pickle_protocol=4),
    "lightning": saver(lightning, "last.ckpt"),
    "parameters": saver(lambda module: module.state_dict(keep_vars=True), "w.bin"),
    "whole module": saver(lambda module: {"model": module, "epoch": 1}),
    "in a tuple": saver(lambda module: (module.state_dict(), 7)),
    "hub folder": save_hub_folder,
    "sharded": save_sharded,
    "sharded by its index": lambda module, folder: save_sharded(module, folder) / "model.safetensors.index.json",
    "sharded torch": lambda module, folder: save_sharded(module, folder, "pytorch_model.bin.index.json", torch.save),
    "distributed": save_distributed,
    "torchscript": save_torchscript,
}


@pytest.mark.parametrize("layout", SAVERS)
def test_the_saved_weights_come_back(tmp_path, layout):
    saved, loaded = zoo.Tied(), zoo.Tied()
    assert load_into(loaded, SAVERS[layout](saved, tmp_path)).notes == []
    assert same_weights(loaded, saved)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float64])
@pytest.mark.parametrize("layout", ["flat", "hub folder", "distributed"])
def test_other_dtypes_keep_their_values(tmp_path, layout, dtype):
    saved, loaded = zoo.Plain().to(dtype), zoo.Plain()
    path = SAVERS[layout](saved, tmp_path)
    load_into(loaded, path)
    assert torch.equal(loaded.fc.weight, saved.fc.weight.float())
    assert {key.dtype for key in triton_builder.inspect(path).keys} == {str(dtype).removeprefix("torch.")}


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_runs_code_only_if_allowed(tmp_path, zipped):
    saved, loaded = zoo.Plain(), zoo.Plain()
    content = {"state_dict": saved.state_dict(), "hook": Payload(tmp_path / "ran")}
    torch.save(content, tmp_path / "w.pt", _use_new_zipfile_serialization=zipped)
    load_into(loaded, tmp_path / "w.pt")
    assert same_weights(loaded, saved)
    assert triton_builder.inspect(tmp_path / "w.pt").not_run == ["posix.mkdir"]
    assert not (tmp_path / "ran").exists()
    load_into(loaded, tmp_path / "w.pt", allow_pickle=True)
    assert (tmp_path / "ran").exists()


def test_the_metadata_of_a_distributed_checkpoint_runs_no_code(tmp_path):
    saved, loaded = zoo.Plain(), zoo.Plain()
    path = save_distributed(saved, tmp_path) / ".metadata"
    metadata = pickle.loads(path.read_bytes())
    metadata.planner_data = Payload(tmp_path / "ran")
    path.write_bytes(pickle.dumps(metadata))
    load_into(loaded, path.parent)
    assert same_weights(loaded, saved)
    assert not (tmp_path / "ran").exists()


class Encoded(torch.Tensor):
    pass


def test_weights_that_need_code_point_to_the_opt_in(tmp_path):
    torch.save({"fc.weight": torch.zeros(8, 8).as_subclass(Encoded), "fc.bias": torch.zeros(8)}, tmp_path / "w.pt")
    with pytest.raises(InputError, match=r"(?s)would run code: .*Encoded.*allow_pickle"):
        load_into(zoo.Plain(), tmp_path / "w.pt")


class WithExtraState(zoo.Plain):
    gain = 1

    def get_extra_state(self):
        return self.gain

    def set_extra_state(self, state):
        self.gain = state


@pytest.mark.parametrize("layout", ["flat", "distributed"])
def test_extra_state_reaches_a_module_that_has_it_and_is_skipped_otherwise(tmp_path, layout):
    saved, loaded = WithExtraState(), WithExtraState()
    saved.gain = 5
    path = SAVERS[layout](saved, tmp_path)
    load_into(loaded, path)
    assert loaded.gain == 5
    load_into(zoo.Plain(), path)


@pytest.mark.parametrize("layout", ["flat", "legacy", "hub folder", "sharded", "distributed", "torchscript"])
def test_a_file_cut_anywhere_is_called_that(tmp_path, layout):
    path = SAVERS[layout](zoo.Plain(), tmp_path)
    files = [file for file in tmp_path.rglob("*") if file.is_file() and file.name != "pytorch_model.bin"]
    for file in files:
        content = file.read_bytes()
        for length in [0, len(content) - 1, *random.Random(0).sample(range(len(content)), 5)]:
            file.write_bytes(content[:length])
            with pytest.raises(InputError, match=r"cut short|not a whole"):
                load_into(zoo.Plain(), path)
        file.write_bytes(content)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 5\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><title>Sign in</title>", "a web page"),
    ],
)
def test_what_stands_in_for_a_download(tmp_path, content, said):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(InputError, match=said):
        load_into(zoo.Plain(), tmp_path)


@pytest.mark.parametrize(
    ("layout", "pattern", "lost", "alone"),
    [
        ("sharded", "*-00002-*", "lost a shard: model-00002", "one shard of several"),
        ("distributed", "*.distcp", "lost a shard: __0_0.distcp", "one rank's shard"),
    ],
)
def test_one_shard_alone_and_one_shard_lost(tmp_path, layout, pattern, lost, alone):
    path = SAVERS[layout](zoo.Plain(), tmp_path)
    with pytest.raises(InputError, match=alone):
        load_into(zoo.Plain(), shard := next(path.glob(pattern)))
    shard.unlink()
    with pytest.raises(InputError, match=lost):
        load_into(zoo.Plain(), path)


def test_an_index_cannot_lead_out_of_its_folder(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(InputError, match="outside its folder"):
        load_into(zoo.Plain(), tmp_path)


def test_a_pickle_that_refers_to_itself_ends(tmp_path, monkeypatch):
    monkeypatch.setattr("triton_builder.sources.checkpoints.torch_file.MOST_VALUES", 1000)
    content = {}
    content |= {"a": content, "b": content}
    torch.save(content, tmp_path / "w.pt")
    with pytest.raises(InputError, match="more than 1000 values"):
        load_into(zoo.Plain(), tmp_path / "w.pt")
