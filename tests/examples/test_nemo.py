"""On real NeMo, with tiny models. Served answers are compared with NeMo's ordinary forward, not its export mode."""

import io
import runpy
import tarfile

import pytest
import torch
import yaml

import triton_builder
from helpers import ROOT, ask, export, levels, load
from triton_builder import InputError

pytestmark = pytest.mark.examples

FORMATS = ["torchscript", "onnx", "tensorrt"]
FEATURES, LENGTHS = torch.randn(2, 80, 300), torch.tensor([300, 170])


@pytest.fixture(scope="module")
def maker(example):
    return runpy.run_path(str(example / "make_models.py"))


@pytest.fixture(scope="module")
def models(example, maker):
    from nemo.collections.asr.models import ASRModel

    maker["save_all"](example / "models")
    restored = {path.stem: ASRModel.restore_from(str(path)) for path in example.glob("models/*.nemo")}
    return {name: model.eval().requires_grad_(False) for name, model in restored.items()}


@pytest.fixture(scope="module")
def server(example, models):
    """Each of the example's models in every format."""
    spec = yaml.safe_load((example / "builder.yaml").read_text())
    spec["models"] = {
        f"{name}_{form}": keys | {"format": form} for name, keys in spec["models"].items() for form in FORMATS
    }
    spec["dims"]["frames"]["max"] = 600
    (example / "all.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    report = triton_builder.build(example / "all.yaml", target="cpu", server="embedded")
    assert levels(report) == dict.fromkeys(spec["models"], "served")
    assert {model.max_batch_size for model in report.models} == {8}
    with triton_builder.serve(report.repository, server="embedded") as running:
        yield running


@pytest.mark.parametrize("form", FORMATS)
def test_ctc(server, models, form):
    (got,) = ask(server, f"ctc_{form}", "logprobs", audio_signal=FEATURES, length=LENGTHS[:, None])
    want = models["ctc"](processed_signal=FEATURES, processed_signal_length=LENGTHS)[0]
    assert torch.allclose(got, want, atol=1e-4)


@pytest.mark.parametrize("form", FORMATS)
def test_rnnt(server, models, form):
    model, targets, states = models["rnnt"], torch.tensor([[3], [9]]).int(), list(torch.randn(2, 2, 2, 16))
    (encoded,) = ask(server, f"rnnt_encoder_{form}", "outputs", audio_signal=FEATURES, length=LENGTHS[:, None])
    assert torch.allclose(encoded, model(processed_signal=FEATURES, processed_signal_length=LENGTHS)[0], atol=1e-4)
    step, sent = encoded[:, :, :1].contiguous(), {f"input_states_{n + 1}": states[n].transpose(0, 1) for n in (0, 1)}
    sent |= {"encoder_outputs": step, "targets": targets, "target_length": torch.ones_like(targets)}
    logits, state = ask(server, f"rnnt_decoder_joint_{form}", "outputs", "output_states_1", **sent)
    predicted, after = model.decoder.predict(targets, states, add_sos=False)
    assert torch.allclose(logits.log_softmax(-1), model.joint.joint(step.mT, predicted), atol=1e-4)
    assert torch.allclose(state.transpose(0, 1), after[0], atol=1e-4)


@pytest.mark.parametrize("form", FORMATS)
def test_a_stream_matches_nemos_own_streaming_step(example, server, models, form):
    model, client = models["streaming"], runpy.run_path(str(example / "stream.py"))
    chunks = list(client["chunks_of"](model, str(ROOT / "examples/whisper/speech.wav")))
    caches, answers = (
        model.encoder.get_initial_cache_state(1),
        client["stream"](server.grpc_url, f"streaming_{form}", chunks),
    )
    assert len(chunks) > 10
    for (chunk, length), got in zip(chunks, answers, strict=True):
        encoded, frames, *caches = model.encoder.cache_aware_stream_step(chunk, length, *caches, keep_all_outputs=False)
        assert torch.allclose(torch.tensor(got), model.decoder(encoder_output=encoded)[0, :frames], atol=1e-4)


@pytest.mark.parametrize(("name", "args"), [("ctc", {}), ("rnnt", {}), ("streaming", {"cache_support": True})])
def test_init_declares_what_the_example_has(example, models, tmp_path, name, args):
    def declared(model):
        return {key: model.get(key) for key in ("module", "batch_axis", "inputs", "outputs", "state")}

    drafted = yaml.safe_load(
        triton_builder.init(example / f"models/{name}.nemo", tmp_path / "a", args=args).spec.read_text()
    )
    committed = yaml.safe_load((example / "builder.yaml").read_text())["models"]
    assert {key: declared(model) for key, model in drafted["models"].items()} == {
        key: declared(model) for key, model in committed.items() if model["source"] == name
    }


def test_the_word_false_turns_the_cache_off_and_fp16_is_checked(example, models, tmp_path):
    args = {"cache_support": "False"}
    spec = triton_builder.init(example / "models/streaming.nemo", tmp_path / "builder.yaml", args=args).spec
    spec.write_text(spec.read_text().replace("precision: fp32", "precision: fp16").replace("max: 2000", "max: 400"))
    (got,) = load(export(spec, "streaming"))(FEATURES, LENGTHS)
    want = models["streaming"](processed_signal=FEATURES, processed_signal_length=LENGTHS)[0]
    assert torch.allclose(got, want, atol=0.05)


def test_the_export_config_chooses_a_hybrids_decoder(maker, models, tmp_path):
    from nemo.collections.asr.models import EncDecHybridRNNTCTCModel
    from omegaconf import OmegaConf

    config = OmegaConf.to_container(maker["rnnt"](**maker["STREAMING"]).cfg)
    config["aux_ctc"] = {"decoder": OmegaConf.to_container(models["ctc"].cfg.decoder)}
    del config["target"]
    EncDecHybridRNNTCTCModel(OmegaConf.create(config)).save_to(str(tmp_path / "hybrid.nemo"))
    for decoder, names in (("ctc", ["hybrid"]), ("rnnt", ["hybrid_encoder", "hybrid_decoder_joint"])):
        args = {"decoder_type": decoder, "cache_support": True}
        drafted = triton_builder.init(tmp_path / "hybrid.nemo", tmp_path / f"{decoder}.yaml", args=args)
        assert drafted.models == names
        assert len(export(drafted.spec, names[0]).record.contract.inputs) == 5


def repacked(source, target, change=lambda config: config):
    with tarfile.open(source) as old, tarfile.open(target, "w:gz") as new:
        for member in [member for member in old if member.isfile()]:
            content = old.extractfile(member).read()
            content = change(content) if member.name.endswith(".yaml") else content
            member.size = len(content)
            new.addfile(member, io.BytesIO(content))
    return target


def test_a_gzipped_file_opens_and_one_that_is_cut_or_names_other_code_does_not(example, models, tmp_path):
    source, call = example / "models/ctc.nemo", f"spec_augment: {{_target_: os.mkdir, path: {tmp_path}/ran}}\n"
    assert triton_builder.init(repacked(source, tmp_path / "old.nemo"), tmp_path / "a").models == ["old"]
    with pytest.raises(InputError, match=r"os\.mkdir"):
        triton_builder.init(repacked(source, tmp_path / "bad.nemo", lambda text: text + call.encode()), tmp_path / "b")
    assert not (tmp_path / "ran").exists()
    (tmp_path / "cut.nemo").write_bytes(source.read_bytes()[:20_000])
    with pytest.raises(InputError, match="cut short"):
        triton_builder.init(tmp_path / "cut.nemo", tmp_path / "c")
