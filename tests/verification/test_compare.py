import numpy as np
import pytest

from triton_builder.core.cases import Case
from triton_builder.core.contract import Dim
from triton_builder.verification.compare import Mismatch, compare, usual_scales
from triton_builder.verification.sizes import sizes_to_check, sizes_to_export


def error(got, want, tolerance=1e-3):
    return compare({"y": np.asarray(got)}, {"y": np.asarray(want)}, tolerance)["y"]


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


def test_a_masks_fill_value_does_not_hide_an_error_beside_it():
    with pytest.raises(Mismatch):
        error([-1e9, -1e9, 1.0, 3.0], [-1e9, -1e9, 1.0, 2.0])


def test_a_lone_value_near_zero_is_measured_against_the_outputs_usual_size():
    cases = [Case({}, {}, {"y": np.array([value])}) for value in (1e-6, -2.0, 2.0)]
    assert compare({"y": np.array([1e-4])}, cases[0].outputs, 1e-3, usual_scales(cases))["y"] == pytest.approx(4.95e-5)
    with pytest.raises(Mismatch):
        compare({"y": np.array([0.01])}, cases[0].outputs, 1e-3, usual_scales(cases))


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


@pytest.mark.parametrize("seed", range(5))
def test_sizes_cover_the_ends_and_the_inside_and_stay_on_the_grid(seed):
    dims = {"batch": Dim(min=1, opt=1, max=4), "frames": Dim(min=1, opt=17, max=49, step=4)}
    reasons, sizes = zip(*sizes_to_check(dims, [], seed, fixed=[3, 13]), strict=True)
    assert sizes[reasons.index("prime")] == {"batch": 2, "frames": 5}
    assert [tuple(size.values()) for size in sizes[:3]] == [(1, 1), (1, 17), (4, 49)]
    assert all(size[name] in dim.sizes for size in sizes for name, dim in dims.items())
    assert {size["frames"] for size in sizes} > {1, 17, 49}
    assert sizes_to_export(dims) == {"batch": 2, "frames": 17}
