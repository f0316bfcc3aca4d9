import pytest

from triton_builder.core.contract import Dim
from triton_builder.verification.cases.sizes import sizes_to_check, sizes_to_export


@pytest.mark.parametrize("seed", range(5))
def test_sizes_cover_the_ends_and_the_inside_and_stay_on_the_grid(seed):
    dims = {"batch": Dim(min=1, opt=1, max=4), "frames": Dim(min=1, opt=17, max=49, step=4)}
    reasons, sizes = zip(*sizes_to_check(dims, [], seed, fixed=[3, 13]), strict=True)
    assert sizes[reasons.index("prime")] == {"batch": 2, "frames": 5}
    assert [tuple(size.values()) for size in sizes[:3]] == [(1, 1), (1, 17), (4, 49)]
    assert all(size[name] in dim.sizes for size in sizes for name, dim in dims.items())
    assert {size["frames"] for size in sizes} > {1, 17, 49}
    assert sizes_to_export(dims) == {"batch": 2, "frames": 17}
