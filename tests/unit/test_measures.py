"""How one answer is judged."""

import numpy as np
import pytest

from triton_builder.core.cases import OPEN_END, SPECIAL, Case, as_bytes
from triton_builder.verification.judging import Mismatch, Standard, compare, judge
from triton_builder.verification.measures.parts import Parts
from triton_builder.verification.measures.whole import usual_scales


def error(got, want, tolerance=1e-3):
    return compare({"y": np.asarray(got)}, {"y": np.asarray(want)}, Standard(tolerance))["y"]


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
def test_errors_are_relative_to_the_outputs_scale(scale):
    want = np.linspace(-1, 1, 50) * scale
    assert error(want * 1.0005, want) == pytest.approx(5e-4)
    with pytest.raises(Mismatch, match=r"off by 0\.01"):
        error(want * 1.01, want)


def test_one_wrong_element_among_millions():
    want = np.ones(4_000_000)
    got = want.copy()
    got[7] = 0
    with pytest.raises(Mismatch):
        error(got, want)


def test_by_norm_a_few_elements_may_be_far_off_and_a_scale_may_not():
    want, standard = {"y": np.ones(10_000)}, Standard(0.15, by_norm=["y"])
    assert compare({"y": np.concatenate([[0], want["y"][1:]])}, want, standard)["y"] == pytest.approx(0.01)
    with pytest.raises(Mismatch):
        compare({"y": want["y"] * 1.2}, want, standard)


def test_a_masks_fill_value_does_not_hide_an_error_beside_it():
    with pytest.raises(Mismatch):
        error([-1e9, -1e9, 1.0, 3.0], [-1e9, -1e9, 1.0, 2.0])


def test_a_lone_value_near_zero_is_measured_against_the_outputs_usual_size():
    cases = [Case({}, {}, {"y": np.array([value])}) for value in (1e-6, -2.0, 2.0)]
    assert compare({"y": np.array([1e-4])}, cases[0].outputs, Standard(1e-3, usual_scales(cases)))[
        "y"
    ] == pytest.approx(4.95e-5)
    with pytest.raises(Mismatch):
        compare({"y": np.array([0.01])}, cases[0].outputs, Standard(1e-3, usual_scales(cases)))


def test_infinities_must_be_in_the_same_places():
    assert error([1.0, -np.inf], [1.0, -np.inf]) == 0


@pytest.mark.parametrize(
    ("got", "want"),
    [
        ([np.nan], [1.0]),
        ([np.nan], [np.nan]),
        ([np.inf], [1.0]),
        ([1.0], [np.inf]),
        ([0.1], [0.0]),
        ([[1.0]], [1.0]),
        (np.float32([1]), np.float64([1])),
        ([1_000_001], [1_000_000]),
        ([True], [False]),
    ],
)
def test_mismatches(got, want):
    with pytest.raises(Mismatch):
        error(got, want)


class Moves:
    """Stands for an original whose outputs rounding moves by these amounts."""

    sees_inside = True

    def __init__(self, **moved):
        self._moved = moved

    def movements(self, case, output, size, *, in_inputs):
        yield np.broadcast_to(np.float32(self._moved.get(output, 0)), case.outputs[output].shape)


def outcomes(got, want, why="", **standard):
    """The status and the code of each output's last result."""
    parts = {name: Parts.of(("batch", *one.shape[1:]), [one]) for name, one in want.items() if one.dtype.kind == "f"}
    results = judge(Case({}, {}, want, why), got, Standard(**{"limit": 1e-3, "parts": parts} | standard))
    return {result.output: (result.status, result.code) for result in results}


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def changed(array, index, change):
    array = array.copy()
    array[index] = change(array[index])
    return array


PIXELS_AND_SCORES = changed(np.abs(normal(4, 12, 30)), np.s_[:, :4], lambda rows: rows * 1920)
BESIDE_A_MASK = normal(4, 40, 8) - 5000 * (normal(4, 40, 8) > 0).astype(np.float32)
INTERLEAVED = changed(normal(4, 60), np.s_[:, ::2], lambda prices: 1e5 + 1e4 * prices)


@pytest.mark.parametrize(
    ("want", "index"),
    [(PIXELS_AND_SCORES, np.s_[:, 7]), (BESIDE_A_MASK, BESIDE_A_MASK > -100), (INTERLEAVED, np.s_[:, 1::2])],
    ids=["a channel", "beside a mask", "interleaved"],
)
def test_a_small_part_is_judged_on_its_own_scale(want, index):
    assert outcomes({"y": want * np.float32(1.0005)}, {"y": want}) == {"y": ("passed", "error")}
    assert outcomes({"y": changed(want, index, lambda part: part * 0.9)}, {"y": want}) == {"y": ("failed", "part")}


def test_a_dead_channel_may_be_off_by_as_much_as_rounding_moves_it():
    want = changed(normal(4, 8, 30), np.s_[:, 3], lambda channel: channel * 1e-4)
    got = changed(want, np.s_[:, 3], lambda channel: channel + np.float32(2e-5))
    assert outcomes({"y": got}, {"y": want}, rounding=Moves(y=1e-5)) == {"y": ("passed", "error")}
    assert outcomes({"y": got}, {"y": want}, rounding=Moves(y=1e-7)) == {"y": ("failed", "part")}


def test_an_integer_is_exact_unless_a_tie_decides_that_very_element():
    want = np.arange(5000)
    got = changed(want, -1, lambda last: last + 1)
    assert outcomes({"y": got}, {"y": want}, rounding=Moves(y=want == 4999)) == {"y": ("passed", "elements")}
    assert outcomes({"y": got}, {"y": want}, rounding=Moves(y=want == 0)) == {"y": ("failed", "elements")}


def test_a_tie_excuses_no_value_that_it_could_not_give():
    want = np.array([0, 3, 2, 1])
    got = changed(want, 0, lambda _: 999999)
    assert outcomes({"y": got}, {"y": want}, rounding=Moves(y=want == 0)) == {"y": ("failed", "elements")}


def test_an_accepted_error_bounds_each_part_too():
    got = changed(PIXELS_AND_SCORES, np.s_[:, 7], np.negative)
    found = outcomes({"y": got}, {"y": PIXELS_AND_SCORES}, SPECIAL + "zeros", precision="fp16", accepted=0.03)
    assert found == {"y": ("failed", "part")}


def test_an_excuse_covers_one_output():
    want = {"best": np.arange(4), "scores": normal(4, 20)}
    got = {"best": want["best"][::-1], "scores": -want["scores"]}
    found = outcomes(got, want, why=SPECIAL + "zeros", rounding=Moves(best=3))
    assert found == {"best": ("excused", "elements"), "scores": ("failed", "error")}


@pytest.mark.parametrize(
    ("why", "factor", "status"),
    [(SPECIAL + "zeros", 1.1, "excused"), (SPECIAL + "zeros", 1.3, "failed"), ("min", 1.1, "failed")],
)
def test_an_accepted_error_has_a_bound_and_covers_only_special_values(why, factor, status):
    want = normal(4, 20)
    found = outcomes({"y": want * np.float32(factor)}, {"y": want}, why, limit=0.02, precision="fp16", accepted=0.2)
    assert found == {"y": (status, "error")}


@pytest.mark.parametrize(
    ("got", "want", "status"),
    [
        (b"the lamp is lit", b"the lamp" + OPEN_END, "passed"),
        (b"a lamp is lit", b"the lamp" + OPEN_END, "failed"),
        (b"the lamp is lit", b"the lamp", "failed"),
    ],
)
def test_a_text_binds_up_to_its_first_tie(got, want, status):
    assert outcomes({"y": as_bytes([got])}, {"y": as_bytes([want])}) == {"y": (status, "text")}
