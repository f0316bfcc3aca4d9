"""What the checks of sizes and indices add to one request to MiniLM, in the runtime alone and on one thread."""

import io
import sys
import time
from collections.abc import Callable

import onnx
import onnxruntime
import torch
import transformers

from common import MINILM, interleaved, judge, parse_options
from triton_builder.core.contract import Contract, Dim, Tensor
from triton_builder.formats.onnx import bounds as onnx_bounds
from triton_builder.formats.torchscript import bounds as torchscript_bounds

NAMES = ["input_ids", "attention_mask"]
CONTRACT = Contract(
    dims={"batch": Dim(min=1, opt=2, max=8), "tokens": Dim(min=1, opt=32, max=256)},
    inputs=tuple(Tensor(name=name, dtype="int64", shape=("batch", "tokens")) for name in NAMES),
    outputs=(),
)
REQUEST = (torch.randint(30000, [1, 16]), torch.ones(1, 16, dtype=torch.int64))
CALLS_PER_REPEAT = 50
# Two copies of one graph differ by up to 5%, and the first that is loaded is the slowest. So each side has several.
COPIES = (True, False, False, True) * 2  # whether each is checked


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(MINILM)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, attention_mask).last_hidden_state


def in_onnx(encoder: Encoder, *, checked: bool) -> Callable[[], object]:
    axes = {name: {0: "batch", 1: "tokens"} for name in NAMES}
    file = io.BytesIO()
    torch.onnx.export(encoder, REQUEST, file, dynamo=False, input_names=NAMES, dynamic_axes=axes)
    model = onnx.load_from_string(file.getvalue())
    if checked:
        onnx_bounds.enforce_bounds(model, CONTRACT, None)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    inputs = {name: tensor.numpy() for name, tensor in zip(NAMES, REQUEST, strict=True)}
    return lambda: session.run(None, inputs)


def in_torchscript(encoder: Encoder, *, checked: bool) -> Callable[[], object]:
    traced = torch.jit.trace(encoder, REQUEST, check_trace=False)
    if checked:
        torchscript_bounds.enforce_bounds(traced, CONTRACT)
    module = torch.jit.load(io.BytesIO(traced.save_to_buffer()))
    return lambda: module(*REQUEST)


def timed(run: Callable[[], object]) -> Callable[[], float]:
    def milliseconds() -> float:
        start = time.perf_counter()
        run()
        return 1000 * (time.perf_counter() - start)

    return milliseconds


@torch.no_grad()
def main() -> None:
    options = parse_options(__doc__)
    torch.set_num_threads(1)
    encoder = Encoder().eval()
    holds = []
    for name, make in (("ONNX", in_onnx), ("TorchScript", in_torchscript)):
        runs = {str(index): timed(make(encoder, checked=checked)) for index, checked in enumerate(COPIES)}
        by_copy = interleaved(runs, options.repeats * CALLS_PER_REPEAT)
        times = {True: [], False: []}
        for checked, measured in zip(COPIES, by_copy.values(), strict=True):
            times[checked] += measured
        holds.append(judge(f"{name}, 16 tokens", times[True], times[False], "ms", 0, 1.03))
    sys.exit(not all(holds))


if __name__ == "__main__":
    main()
