import json
import shutil

import pytest
import torch

import triton_builder
from helpers import contents, run, save_weights
from triton_builder import InputError


@pytest.fixture
def spec(codec, tmp_path):
    shutil.copytree(codec[0].parent, tmp_path / "project", ignore=shutil.ignore_patterns("*model_repository*"))
    return tmp_path / "project/builder.yaml"


def test_loose_files_and_no_repository(spec, tmp_path):
    names = ["models.encoder.export_as='{checkpoint}_{weights}.jit'", "models.decoder.export_as=decoder.engine"]
    report = json.loads(run("export", *names, "--json", cwd=spec.parent).stdout)
    written = sorted(path.name for path in spec.parent.glob("exported/*"))
    assert written == ["Codec_reg.jit", "decoder.onnx", "decoder.rtx.plan", "half.onnx"]
    assert "has not been run" in report["models"][1]["notes"][0]
    assert "roundtrip" in report["notes"][0]
    assert not (spec.parent / "model_repository").exists()
    x = torch.randn(2, 3, 10)
    want = save_weights(tmp_path, "Codec").encoder(x)
    assert torch.allclose(torch.jit.load(spec.parent / "exported/Codec_reg.jit")(x), want)


def test_other_content_is_replaced_only_by_force(spec, tmp_path):
    for _ in range(2):
        triton_builder.export(spec, output=tmp_path / "out")
    good = contents(tmp_path / "out")
    (tmp_path / "out/half.onnx").write_text("mine")
    (tmp_path / "out/encoder.pt").unlink()
    before = contents(tmp_path / "out")
    with pytest.raises(InputError, match="--force"):
        triton_builder.export(spec, output=tmp_path / "out")
    assert contents(tmp_path / "out") == before
    triton_builder.export(spec, output=tmp_path / "out", force=True)
    assert contents(tmp_path / "out") == good


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("Codec.safetensors", "a checkpoint of this spec"),
        ("half.onnx", "would both be"),
        ("../up.pt", "a file's name"),
        ("{model.__class__}", "a file's name"),
    ],
)
def test_names_that_are_refused(spec, name, said):
    with pytest.raises(InputError, match=said):
        triton_builder.export(spec, f"models.encoder.export_as='{name}'", output=spec.parent, force=True)
