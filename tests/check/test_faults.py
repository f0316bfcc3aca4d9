"""Models that export without complaint, and wrongly."""

import pytest

from helpers import X, export, write_spec
from triton_builder import CheckError


def test_a_branch_on_a_size_names_the_dim(tmp_path):
    with pytest.raises(CheckError, match=r"m: the fp32 export differs .*seq=64(.|\n)*The dim at fault: 'seq'\n"):
        export(write_spec(tmp_path, "LongBranch"))


def test_a_baked_value_is_caught_even_with_one_shape(tmp_path):
    with pytest.raises(CheckError, match="Python values"):
        export(write_spec(tmp_path, "BakedValue", {"m": {"inputs": {"x": X | {"shape": [2, 8]}}}}))


@pytest.mark.parametrize("form", ["torchscript", "onnx"])
def test_fp16_overflow_is_seen_on_a_cpu(tmp_path, form):
    with pytest.raises(CheckError, match="fp16 may be too narrow"):
        export(write_spec(tmp_path, "Overflows", {"m": {"format": form, "precision": "fp16"}}))


@pytest.mark.parametrize(
    ("factory", "reason"), [("MixesRows", "depends on the other rows"), ("TimeFirst", "only its first axis")]
)
def test_batching_is_refused_where_it_would_mix_requests(tmp_path, factory, reason):
    assert reason in export(write_spec(tmp_path, factory)).record.unbatchable
