"""Which of a checkpoint's tensors a module gets."""

import pytest
import torch
from torch.optim.swa_utils import AveragedModel

import triton_builder
import zoo
from helpers import CODEC_MODELS, export, load_into, prefixed, same_weights, write_spec
from triton_builder import InputError


@pytest.fixture
def load(tmp_path):
    def load(module, content, **keys):
        torch.save(content, tmp_path / "w.pt")
        return load_into(module, tmp_path / "w.pt", **keys)

    return load


def normed():
    module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    for tensor in (module[1].weight, module[1].bias, module[1].running_mean):
        tensor.data.normal_()
    return module


def twins(regular, ema):
    dashed = {f"ema.network-{key.replace('.', '-')}": value.data for key, value in ema.named_parameters()}
    return {"model": prefixed("network.", regular) | dashed, "iteration": 5}


EMA_LAYOUTS = {
    "cosmos tokenizer": twins,
    "cosmos predict2": lambda regular, ema: prefixed("net.", regular) | prefixed("net_ema.", ema),
    "AveragedModel": lambda regular, ema: {"model": regular.state_dict(), "averaged": AveragedModel(ema).state_dict()},
    "beside the top level": lambda regular, ema: regular.state_dict() | {"ema": ema.state_dict()},
    "timm": lambda regular, ema: {"state_dict": regular.state_dict(), "state_dict_ema": prefixed("module.", ema)},
    "mmengine": lambda regular, ema: {
        "state_dict": ema.state_dict(),
        "ema_state_dict": prefixed("module.", regular) | {"steps": torch.tensor(3)},
    },
    "ema-pytorch": lambda regular, ema: prefixed("ema.online_model.", regular) | prefixed("ema.ema_model.", ema),
    "lightning": lambda regular, ema: {
        "state_dict": prefixed("net.", ema),
        "current_model_state": prefixed("net.", regular),
        "averaging_state": {"n_averaged": torch.tensor(3)},
    },
}


@pytest.mark.parametrize("layout", EMA_LAYOUTS)
def test_ema_by_default_and_regular_on_request(load, tmp_path, layout):
    regular, ema, module = normed(), normed(), normed()
    ema[1].running_mean = regular[1].running_mean
    content = EMA_LAYOUTS[layout](regular, ema)
    (note,) = load(module, content).notes
    assert same_weights(module, ema)
    assert note.startswith("Took the checkpoint's EMA weights")
    loaded = load(module, content, weights="regular")
    assert same_weights(module, regular)
    assert (loaded.weights, loaded.notes) == ("regular", [])
    assert load(module, content, weights="ema").notes == []
    assert len(triton_builder.inspect(tmp_path / "w.pt").ema) == 1


def test_an_averaged_model_alone(load):
    ema, module = normed(), normed()
    assert load(module, AveragedModel(ema).state_dict(), weights="ema").weights == "ema"
    assert same_weights(module, ema)
    with pytest.raises(InputError, match="are an EMA"):
        load(module, AveragedModel(ema).state_dict(), weights="regular")


def test_a_frozen_parameter_has_no_twin_and_that_is_said(load):
    regular, ema, module = zoo.Plain(), zoo.Plain(), zoo.Plain()
    content = twins(regular, ema)
    del content["model"]["ema.network-fc-bias"]
    (note,) = load(module, content, weights="ema").notes
    assert "fc.bias" in note
    assert torch.equal(module.fc.weight, ema.fc.weight)
    assert torch.equal(module.fc.bias, regular.fc.bias)


def test_the_twin_of_a_tied_weight_wins_under_both_names(load):
    ema, module = zoo.Tied(), zoo.Tied()
    assert load(module, twins(zoo.Tied(), ema), weights="ema").notes == []
    assert same_weights(module, ema)


def test_ema_that_is_not_there_is_never_replaced_quietly(load):
    saved = zoo.Plain()
    with pytest.raises(InputError, match="it has no EMA"):
        load(zoo.Plain(), saved.state_dict(), weights="ema")
    listed = {"model": saved.state_dict(), "ema": {"shadow_params": [weight.data for weight in saved.parameters()]}}
    with pytest.raises(InputError, match="does not go with these weights"):
        load(zoo.Plain(), listed, weights="ema")
    assert "Took the regular weights" in load(zoo.Plain(), listed).notes[0]


def test_layers_that_are_merely_called_ema_or_module(load):
    def made():
        return torch.nn.ModuleDict({"fc": torch.nn.Linear(2, 2)} | {name: zoo.Plain() for name in ("ema", "module")})

    saved, module = made(), made()
    assert load(module, prefixed("module.", saved)).weights == "regular"
    assert same_weights(module, saved)


@pytest.mark.parametrize(
    "spelling",
    ["module.fc.{}", "_orig_mod.module.fc.{}", "fc._checkpoint_wrapped_module.{}", "net._orig_mod.fc._orig_mod.{}"],
)
def test_wrappers_anywhere_in_a_key(load, spelling):
    saved, module = zoo.Plain(), zoo.Plain()
    load(module, {spelling.format(key): value for key, value in saved.fc.state_dict().items()})
    assert same_weights(module, saved)


def test_two_sets_of_weights_need_a_prefix(load):
    student, module = zoo.Plain(), zoo.Plain()
    content = {"state_dict": prefixed("teacher.", zoo.Plain()) | prefixed("student.", student)}
    with pytest.raises(InputError, match=r"several prefixes: 'state_dict.teacher.', 'state_dict.student.'"):
        load(module, content)
    with pytest.raises(InputError, match=r"did you mean 'state_dict.student.'"):
        load(module, content, prefix="state_dict.studnet")
    for prefix in ("student", "state_dict.student."):
        load(module := zoo.Plain(), content, prefix=prefix)
        assert same_weights(module, student)


def test_a_prefix_is_not_overruled_by_an_ema(load):
    regular, module = zoo.Plain(), zoo.Plain()
    load(module, prefixed("net.", regular) | prefixed("net_ema.", zoo.Plain()), prefix="net.")
    assert same_weights(module, regular)


def test_two_spellings_of_one_key_are_refused(load):
    with pytest.raises(InputError, match=r"unknown to the module: fc._orig_mod.bias"):
        load(zoo.Plain(), zoo.Plain().state_dict() | {"fc._orig_mod.bias": torch.zeros(8)})


def test_another_network_beside_it_is_pointed_out(load):
    (note,) = load(zoo.Plain(), prefixed("generator.", zoo.Plain()) | prefixed("critic.", normed())).notes
    assert "critic.0.weight" in note


def test_every_mismatch_is_listed_with_the_nearest_name(load):
    with pytest.raises(InputError) as caught:
        load(zoo.Plain(), {"module.fc.weight": torch.zeros(4, 8), "module.fc.biases": torch.zeros(8)})
    assert caught.value.message.splitlines()[1:] == [
        "  missing from the checkpoint: fc.bias (nearest: fc.biases)",
        "  unknown to the module: fc.biases (nearest: fc.bias)",
        "  of another shape or kind: fc.weight is [4, 8], not [8, 8]",
    ]


def test_quantized_weights_are_not_taken_for_floats(load):
    with pytest.raises(InputError, match="is int8, not a float"):
        load(zoo.Plain(), {"fc.weight": torch.zeros(8, 8, dtype=torch.int8), "fc.bias": torch.zeros(8)})


def test_rename_and_the_allow_lists(load):
    saved, module = normed(), normed()
    state = {f"blocks.{key}".replace("bias", "beta"): value for key, value in saved.state_dict().items()}
    state["blocks.2.weight"] = state.pop("blocks.1.running_var")
    keys = {"rename": {"blocks.*.beta": "blocks.*.bias"}, "allow_missing": ["*.running_var"], "allow_unexpected": ["2"]}
    (note,) = load(module, state, **keys).notes
    assert same_weights(module, saved)
    assert "1.running_var" in note
    for left_out in keys:
        with pytest.raises(InputError, match="do not match"):
            load(normed(), state, **{key: value for key, value in keys.items() if key != left_out})


def test_rename_swaps_and_never_merges(load):
    saved, module = torch.nn.LayerNorm(3), torch.nn.LayerNorm(3)
    load(module, saved.state_dict(), rename={"weight": "bias", "bias": "weight"})
    assert torch.equal(module.bias, saved.weight)
    for rename, said in (({"weight": "bias"}, "turns both"), ({"weigh": "x"}, "no key has the part")):
        with pytest.raises(InputError, match=said):
            load(module, saved.state_dict(), rename=rename)


def test_a_modules_own_hooks_for_old_names_count(load):
    old = torch.nn.utils.weight_norm(torch.nn.Linear(4, 4))
    new = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4))
    load(new, {"model": old.state_dict()})
    assert torch.allclose(new.weight, old.weight)


def test_weights_that_the_module_ties_must_agree(load):
    with pytest.raises(InputError, match=r"tied in the module.*embed.weight and head.weight"):
        load(zoo.Tied(), {"embed.weight": torch.zeros(50, 8), "head.weight": torch.ones(50, 8)})
    with pytest.raises(InputError, match="missing"):
        load(zoo.Tied(), {})


def test_an_ema_of_another_network_is_not_taken(load):
    content = {name: zoo.Plain().state_dict() for name in ("G_A", "G_B", "G_A_ema")}
    assert load(zoo.Plain(), content, prefix="G_A", weights="ema").prefix == "G_A_ema."
    with pytest.raises(InputError, match="does not go with these weights"):
        load(zoo.Plain(), content, prefix="G_B", weights="ema")


def test_names_that_deny_an_ema_or_hide_one(load):
    state = zoo.Plain().state_dict()
    with pytest.raises(InputError, match="several prefixes"):
        load(zoo.Plain(), {"model": state, "model_no_ema": state})
    (note,) = load(zoo.Plain(), {"state_dict": state, "optimizer_states": [{"ema": list(state.values())}]}).notes
    assert "optimizer_states.0.ema." in note


def test_a_module_on_the_meta_device(load):
    with pytest.raises(InputError, match="meta device"):
        load(zoo.Plain().to("meta"), zoo.Plain().state_dict())


def test_load_into_names_what_it_leaves_untrained(tmp_path):
    spec = write_spec(tmp_path, "Codec", {"m": CODEC_MODELS["encoder"]})
    torch.save(zoo.Codec().encoder.state_dict(), tmp_path / "part.pt")
    spec.write_text(spec.read_text().replace("Codec.safetensors", "part.pt\n    load_into: encoder"))
    assert export(spec).record.notes[0].startswith("Outside 'encoder', so as the factory made them: decoder")
