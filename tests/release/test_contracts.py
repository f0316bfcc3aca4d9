from tritonclient.grpc import model_config_pb2 as pb

from triton_builder.core.contract import Contract, Dim, Tensor
from triton_builder.release.comparison.contracts import changed_defaults, losses
from triton_builder.serving.hand_written.described import described

DIMS = {"long": Dim(min=1, opt=1, max=100), "short": Dim(min=1, opt=1, max=10)}


def built_with(*shape):
    entry = {"name": "x", "data_type": "TYPE_FP32", "dims": [-1, -1]}
    manifest = described("m", pb.ModelConfig(input=[entry], output=[entry]), "onnxruntime_onnx", 1)
    contract = Contract(dims=DIMS, inputs=(Tensor(name="x", dtype="float32", shape=shape),), outputs=())
    return manifest.model_copy(update={"hand_written": False, "contract": contract})


def test_an_input_whose_axes_swap_their_dims_loses_requests():
    old = built_with("long", "short")
    assert list(losses(old, old)) == []
    assert list(losses(old, built_with("short", "long"))) == [
        "the axes of 'x' follow other dims than in the served version"
    ]


def test_another_default_and_a_lost_one_are_named():
    def with_default(value):
        tensor = Tensor(name="x", dtype="float32", shape=("long",), optional=value is not None, default=value)
        return built_with("long").model_copy(update={"contract": Contract(dims=DIMS, inputs=(tensor,), outputs=())})

    assert list(changed_defaults(with_default(1), with_default(2))) == ["the default of 'x' would be 2, not 1"]
    assert list(losses(with_default(1), with_default(None))) == ["the input 'x' would no longer be optional"]
