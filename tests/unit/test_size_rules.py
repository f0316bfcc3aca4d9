import pytest

from triton_builder.core.contract import Contract, Dim, Tensor
from triton_builder.formats.bounds import Place, size_rules

DIMS = {"batch": Dim(min=2, opt=2, max=8, step=2), "seq": Dim(min=5, opt=9, max=65, step=4)}


def rules(*shapes, **more):
    inputs = tuple(Tensor(name=f"x{index}", dtype="float32", shape=shape) for index, shape in enumerate(shapes))
    return size_rules(Contract(dims=DIMS, inputs=inputs, outputs=(), **more))


@pytest.mark.parametrize(
    ("axis", "sizes"),
    [
        ("seq", range(5, 66, 4)),
        ("2 * seq + 1", range(11, 132, 8)),
        ("seq // 4", range(1, 17)),
        ("batch", range(2, 9)),
        ("batch + seq", range(7, 74)),
    ],
)
def test_the_sizes_of_an_axis(axis, sizes):
    (rule,) = rules((3, axis))
    assert (rule.place, rule.sizes) == (Place(0, 1), sizes)


def test_an_axis_that_follows_no_dim_is_free():
    assert rules(("latent_1",)) == []


def test_axes_of_one_name_must_be_equal():
    assert [rule.same_as for rule in rules(("batch", "seq"), ("seq",))] == [Place(0, 0), Place(0, 1), Place(0, 1)]


def test_a_sequence_sends_one_row():
    assert rules(("batch",), state={"x0": "next"})[0].lowest == 1
