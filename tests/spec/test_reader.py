import json
import re

import jsonschema
import pytest
import yaml

from helpers import ROOT
from triton_builder import InputError
from triton_builder.core.contract import Dim
from triton_builder.formats import load_project
from triton_builder.spec.loader import on_one_line
from triton_builder.spec.schema import Spec

SPEC = """\
sources:
  net: {factory: "model.py:Net", args: {eps: 1e-5}}
dims:
  batch: {max: 8}
  frames: {min: 1, opt: 17, max: 49, step: 4}
models:
  enc.v2:
    source: net
    format: onnx
    inputs:
      video: {dtype: float32, shape: [batch, 3, frames]}
    outputs: [latent]
  dec:
    source: net
    format: tensorrt
    inputs:
      latent: {from: enc.v2.latent}
ensembles:
  both: [enc.v2, dec]
"""


@pytest.fixture
def read(tmp_path):
    def read(*overrides, text=SPEC):
        (tmp_path / "builder.yaml").write_bytes(text.encode())
        return load_project(tmp_path / "builder.yaml", overrides)

    return read


def test_defaults(read):
    project = read()
    assert project.dims("enc.v2")["batch"] == Dim(min=1, opt=4, max=8)
    assert project.spec.sources["net"].args == {"eps": 1e-5}
    assert (project.tolerance("dec"), project.tolerance("both")) == (1e-3, 2e-3)


def test_a_decoder_inherits_its_encoders_dims(read):
    project = read("models.enc.v2.dims.frames.max=9", "models.dec.dims.batch=2")
    assert project.dims("dec") == {"batch": Dim(min=2, opt=2, max=2), "frames": Dim(min=1, opt=9, max=9, step=4)}
    assert project.dims("enc.v2")["batch"].max == 8
    assert project.dims("both") == project.dims("dec")


def test_overrides_are_yaml_and_reach_into_lists(read):
    project = read("triton=25.10", "models.enc.v2.inputs.video.shape.1=5", "models.dec.tensorrt={workspace: 1GiB}")
    assert project.spec.triton == "25.10"
    assert project.spec.models["enc.v2"].inputs["video"].shape == ["batch", 5, "frames"]
    assert project.spec.models["dec"].tensorrt.workspace == 2**30


def test_an_override_leaves_an_alias_alone(read):
    text = SPEC.replace("  dec:", "  dec: &dec").replace("ensembles:", "  twin: *dec\nensembles:")
    models = read("models.twin.precision=fp16", text=text).spec.models
    assert (models["dec"].precision, models["twin"].precision) == ("fp32", "fp16")


def test_a_file_saved_on_windows(read):
    assert read(text="\ufeff" + SPEC.replace("\n", "\r\n")).spec == read().spec


def test_a_release_newer_than_the_table_gets_the_newest_limits(read):
    assert read("triton=31.01").release.onnx_opset == 26


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ("nonsense", "not an override"),
        ("seed=[", "override 'seed=['"),
        ("models.dec.format.x=1", "cannot set 'x'"),
        ("ensembles.both.2=dec", "not an index"),
        ("models.enc.v2.inputs.video.shape=[batch, 100000, 100000]", "the limit for one example is 2 GiB"),
        ("models.enc.v2.inputs.video.range=[1, frame]", "did you mean 'frames'"),
        ("models.enc.v2.batch_axis.video=1", "is not 'batch'"),
        ('sources.net.checkpoint="a\\0b"', "holds a control character"),
        ("""models.dec.inputs={'a" } name: "b': {from: enc.v2.latent}}""", "expected letters, digits"),
        ("version=2", "version: Input should be 1"),
        ("triton=23.10", "from 24.08 on"),
        ("models.dec.precison=fp16", "did you mean 'precision'"),
        ("models.dec.batching.dynamc=true", "did you mean 'dynamic'"),
        ("models.dec.profiles=[{batch: {mx: 1}}]", "did you mean 'max'"),
        ("models.dec.source=nett", "did you mean 'net'"),
        ("models.dec.inputs.latent.from=enc.v2.latents", "did you mean 'latent'"),
        ("models.dec.inputs.latent.dtype=int64", "'from' supplies"),
        ("models.enc.v2.inputs.video={from: dec.y}", "form a circle"),
        ("models.enc.v2.inputs.video.shape=[batch, frame]", "did you mean 'frames'"),
        ("models.enc.v2.inputs.video.shape=[batch, -1]", "give an axis that varies a name"),
        ("models.enc.v2.inputs.video.shape=[batch, 0]", "shape.1: Input should be greater than 0"),
        ("dims.bacth.max=8", "did you mean 'batch'"),
        ("models.decc.precision=fp16", "did you mean 'dec'"),
        ("models.dec.format=plan", "override 'models.dec.format=plan': models.dec.format"),
        ("models.enc.v2.inputs.video={dtype: uint8, shape: [1], range: [0, 256]}", "does not fit uint8"),
        ("models.enc.v2.opset=27", "opsets up to 26"),
        ("models.enc.v2.outputs=[latent, latent]", "a name of its own"),
        ("dims.frames.max=48", "max 48 is not among"),
        ("dims.batch={min: 3, max: 2}", "below min"),
        ("dims.batch={min: 2, max: 8, step: 2}", "takes no step"),
        ("models.dec.dims.frame=4", "did you mean 'frames'"),
        ("models.dec.dims.batch={min: 9, max: 12}", "steps disagree"),
        ("models.dec.profiles=[{batch: {max: 2}}, {batch: {min: 4}}]", "no profile covers batch=3"),
        ("models.dec.profiles=[{batch: {max: 2}}, {frames: {max: 9}}]", "no profile covers batch=3, frames=13"),
        ("models.dec.profiles=[{batch: {max: 9}}]", "not a part of"),
        ("models.dec.batching.preferred_sizes=[16]", "above the largest batch"),
        ("models.dec.instances.kind=cpu", "kind 'cpu'"),
        ("models.dec.config.max_batch_size=3", "generated from the 'batch' dim"),
        ("models.dec.config.response_cach={}", "did you mean 'response_cache'"),
        ("models.dec.config.response_cache.enabled=true", 'no field named "enabled"'),
        ("ensembles.dec=[dec]", "has this name already"),
        ("ensembles={../up: [dec]}", "expected letters and digits"),
    ],
)
def test_refusals(read, override, complaint):
    with pytest.raises(InputError, match=re.escape(complaint)):
        read(override)


def test_every_problem_comes_with_its_line(read):
    text = SPEC.replace("format: onnx", "format: onx").replace("    format: tensorrt\n", "")
    text = text.replace("{max: 8}", "{min: 9, max: 8}").replace("v2, dec]", "v2, dek]")
    with pytest.raises(InputError) as caught:
        read(text=text)
    dim, first, second, step = caught.value.message.splitlines()
    assert "builder.yaml:4: dims.batch: max 8 is below min 9" in dim
    assert "builder.yaml:18: ensembles.both: no model 'dek'; did you mean 'dec'?" in step
    assert "builder.yaml:9: models.enc.v2.format: 'onx' is not known; did you mean 'onnx'?" in first
    assert "builder.yaml:13: models.dec.format: this is required" in second


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "is a mapping"),
        ("a: [", "builder.yaml:1"),
        ("a:\n\tb: 1", "has tabs"),
        ("\0", "1: this line has a control character"),
        (SPEC + "dims: {}", ":20: 'dims' is given"),
    ],
)
def test_files_that_are_no_spec(read, text, complaint):
    with pytest.raises(InputError, match=complaint):
        read(text=text)


def test_the_committed_schema_is_current_and_usable():
    schema = json.loads((ROOT / "docs/builder.schema.json").read_text())
    assert schema == Spec.model_json_schema(), "run: make schema"
    jsonschema.validate(yaml.safe_load(SPEC), schema)
    jsonschema.validate(yaml.safe_load((ROOT / "builder.yaml").read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(SPEC.replace("format", "fromat")), schema)


@pytest.mark.parametrize("precision", ["FP16", "half", "float16", "torch.float16"])
def test_spellings(read, precision):
    spelt = [f"models.dec.precision={precision}", "models.dec.format=TensorRT", "models.enc.v2.inputs.video.dtype=FP32"]
    assert read(*spelt).spec == read("models.dec.precision=fp16").spec


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("#" * 2**21, "1 MiB"),
        ("a: " + "[" * 5000 + "]" * 5000, "32 levels"),
        ("a: &a [*a]", "inside its own anchor"),
        (
            "k0: &k0 [x, x]\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}, *k{n}]\n" for n in range(30)),
            "100000 values",
        ),
    ],
    ids=["size", "nesting", "circle", "aliases"],
)
def test_limits(read, text, complaint):
    with pytest.raises(InputError, match=complaint):
        read(text=text)


@pytest.mark.parametrize(("typed", "number"), [("016", 16), ("08", 8), ("1_024", 1024), ("0x10", 16)])
def test_a_number_is_decimal_unless_it_says_otherwise(read, typed, number):
    assert read(text=SPEC.replace("max: 8", f"max: {typed}")).dims("dec")["batch"].max == number
    assert read(f"dims.batch.max={typed}").dims("dec")["batch"].max == number


@pytest.mark.parametrize("text", ["016", "08", "1e5", "1:30"])
def test_text_that_looks_like_a_number_stays_text(read, text):
    assert read(f"sources.net.args.name={on_one_line(text)}").spec.sources["net"].args["name"] == text


def test_backslashes_separate_folders(read):
    source = r"sources.net={factory: 'src\model.py:Net', checkpoint: runs\last.pt, depends_on: ['s3://a\b', .\data]}"
    spec = read(source, text=SPEC + r"repository: out\models").spec
    assert (spec.repository, spec.sources["net"].factory) == ("out/models", "src/model.py:Net")
    assert (spec.sources["net"].checkpoint, spec.sources["net"].depends_on) == ("runs/last.pt", [r"s3://a\b", "./data"])


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        (r'"out\new"', "backslash in double quotes"),
        (r'"out\models"', "a backslash starts an escape"),
        (r"C:\out", "Windows drive"),
    ],
)
def test_a_windows_path_that_cannot_be_read(read, typed, said):
    with pytest.raises(InputError, match=rf"builder.yaml:20: (.|\n)*{said}"):
        read(text=f"{SPEC}repository: {typed}")


def test_a_file_in_another_encoding(tmp_path):
    (tmp_path / "builder.yaml").write_bytes(SPEC.replace("dims:", "dims:  # größer").encode("cp1252"))
    with pytest.raises(InputError, match=r"builder.yaml:3: .*\nSave it as UTF-8"):
        load_project(tmp_path / "builder.yaml")
