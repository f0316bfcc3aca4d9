"""What three real FSDP2 ranks leave behind, read by this one process."""

import shutil
import subprocess
import sys

import pytest
import torch

import triton_builder
import zoo
from helpers import load_into, locate
from triton_builder import InputError

TRAIN = """
import os, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
torch.manual_seed(0)
nets = torch.nn.ModuleDict({name: torch.nn.ModuleDict({"fc": torch.nn.Linear(8, 8)}) for name in ("net", "net_ema")})
torch.save(nets.state_dict(), f"whole{dist.get_rank()}.pt")
for net in nets.values():
    fully_shard(net.fc)
dcp.save(nets.state_dict(), checkpoint_id="run/checkpoints/iter_000000005/model")
dcp.save({"step": torch.zeros(1)}, checkpoint_id="run/checkpoints/iter_000000005/optim")
torch.save(nets.net.state_dict(), f"rank{dist.get_rank()}.pt")
dist.destroy_process_group()
os._exit(0)  # a Gloo thread that frees a tensor while Python shuts down aborts the process (pytorch#190489)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    (folder / "train.py").write_text(TRAIN)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*launch, "--nproc-per-node=3", "train.py"], cwd=folder, check=True)
    (folder / "run/checkpoints/iter_000000009/model").mkdir(parents=True)  # still being written
    (folder / "run/checkpoints/latest_checkpoint.txt").write_text("iter_000000005\n")
    return folder


@pytest.mark.parametrize(
    "inside", ["", "checkpoints", "checkpoints/iter_000000005", "checkpoints/iter_000000005/model"]
)
@pytest.mark.parametrize(("weights", "prefix"), [(None, "net_ema"), ("regular", "net")])
def test_from_any_of_its_folders(folder, inside, weights, prefix):
    load_into(module := zoo.Plain(), folder / "run" / inside, weights=weights)
    assert torch.equal(module.fc.weight, torch.load(folder / "whole0.pt")[f"{prefix}.fc.weight"])


def test_only_the_models_files_count(folder):
    located = locate("run", folder)
    assert located.origin == "run/checkpoints/iter_000000005/model"
    assert sorted(located.files) == [".metadata", "__0_0.distcp", "__1_0.distcp", "__2_0.distcp"]
    assert triton_builder.inspect(folder / "run").layout == "distributed, from 3 ranks"


@pytest.mark.parametrize("allow_pickle", [False, True])
def test_what_one_rank_saved_is_refused(folder, allow_pickle):
    with pytest.raises(InputError, match="one rank's shard"):
        load_into(zoo.Plain(), folder / "rank1.pt", allow_pickle=allow_pickle)


def test_without_a_pointer_the_last_iteration_counts_even_if_it_is_unfinished(folder, tmp_path):
    run = shutil.copytree(folder / "run/checkpoints", tmp_path / "run")
    (run / "latest_checkpoint.txt").unlink()
    shutil.copy(run / "iter_000000005/model/__0_0.distcp", run / "iter_000000009/model")
    with pytest.raises(InputError, match=r"iter_000000009/model has shards .* but no \.metadata"):
        locate(run)
