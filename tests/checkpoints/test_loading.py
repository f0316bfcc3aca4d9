import os

import pytest
import safetensors.torch
import torch

import zoo
from triton_builder import InputError
from triton_builder.checkpoints import read_checkpoint
from triton_builder.checkpoints.matching import load_strictly


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt", "legacy.pth"])
def test_tied_weights_load_from_every_format(tmp_path, name):
    saved, loaded = zoo.Tied(), zoo.Tied()
    if name.endswith(".safetensors"):
        safetensors.torch.save_model(saved, str(tmp_path / name))
    else:
        torch.save(saved.state_dict(), tmp_path / name, _use_new_zipfile_serialization=name == "w.pt")
    load_strictly(loaded, read_checkpoint(tmp_path / name))
    assert torch.equal(loaded.head.weight, saved.embed.weight)


def test_every_mismatch_is_listed():
    with pytest.raises(InputError) as caught:
        load_strictly(zoo.Plain(), {"fc.weight": torch.zeros(4, 8), "extra": torch.zeros(1)})
    assert caught.value.message.splitlines()[1:] == [
        "  missing from the checkpoint: fc.bias",
        "  unknown to the module: extra",
        "  of another shape: fc.weight is [4, 8], not [8, 8]",
    ]


def test_weights_that_the_module_ties_must_agree():
    with pytest.raises(InputError, match=r"tied in the module.*embed.weight and head.weight"):
        load_strictly(zoo.Tied(), {"embed.weight": torch.zeros(50, 8), "head.weight": torch.ones(50, 8)})


def test_tied_weights_need_one_of_their_names():
    with pytest.raises(InputError, match="missing"):
        load_strictly(zoo.Tied(), {})


def test_a_pickle_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"hook": Payload()}, tmp_path / "w.pt")
    with pytest.raises(InputError, match="would run code"):
        read_checkpoint(tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("name", "save"), [("w.pt", torch.save), ("w.safetensors", safetensors.torch.save_file)])
def test_a_truncated_file(tmp_path, name, save):
    save(zoo.Plain().state_dict(), tmp_path / name)
    os.truncate(tmp_path / name, 200)
    with pytest.raises(InputError, match="not a whole"):
        read_checkpoint(tmp_path / name)
