"""Runs an fp32 graph on calibration data, and chooses the range of each activation that will be quantized."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime

from triton_builder.core.cases import Array, Arrays

SAMPLED_ROWS, SAMPLED_COLUMNS = 2048, 256
SMOOTHINGS = (0, 0.35, 0.5, 0.65, 0.8)
CLIPS = (1, 0.85, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2)
TINY = 1e-12


@dataclass(frozen=True)
class Grid:
    """The values that 8 bits can hold."""

    dtype: type
    largest: float  # of a weight
    is_symmetric: bool = True

    def of_range(self, low: float, high: float) -> tuple[float, int]:
        """Returns an activation's scale and zero point."""
        if self.is_symmetric:
            return max(-low, high, TINY) / self.largest, 0
        scale = max(max(high, 0) - min(low, 0), TINY) / 255
        return scale, round(-min(low, 0) / scale)

    def activations(self, values: Array, scale: float, zero: int) -> Array:
        if self.is_symmetric:
            return self.rounded(values / scale) * scale
        return np.asarray((np.clip(np.rint(values / scale) + zero, 0, 255) - zero) * scale)

    def weight_scales(self, weight: Array, axis: int) -> Array:
        """One for each output channel, with the weight's rank."""
        others = tuple(one for one in range(weight.ndim) if one != axis)
        return np.asarray(np.maximum(np.abs(weight).max(others, keepdims=True), TINY) / self.largest, np.float32)

    def rounded(self, steps: Array) -> Array:
        clipped = np.clip(steps, -self.largest, self.largest)
        return clipped.astype(self.dtype).astype(np.float32) if self.dtype == FP8.dtype else np.rint(clipped)


INT8, FP8 = Grid(np.int8, 127), Grid(ml_dtypes.float8_e4m3fn, 448)
# A processor without VNNI adds two products in 16 bits, which 8-bit weights would saturate.
CPU_INT8 = Grid(np.uint8, 63, is_symmetric=False)


@dataclass
class Seen:
    """What an activation held: the ends of each channel, and a sample of its vectors along the channels."""

    low: Array
    high: Array
    rows: list[Array] = field(default_factory=list)


@dataclass(frozen=True)
class Scaling:
    smoothing: Array | None  # each channel is divided by this, and its weights are multiplied
    scale: float
    zero: int


def observe(graph: Path, axes: Mapping[str, int], batches: Sequence[Arrays]) -> dict[str, Seen]:
    """`axes` has the channel axis of each activation to watch."""
    seen: dict[str, Seen] = {}
    generator, count = np.random.default_rng(0), -(-SAMPLED_ROWS // len(batches))
    for values in _activations(graph, list(axes), batches):
        for name, array in ((name, array) for name, array in values.items() if array.size):
            rows = np.moveaxis(array, axes[name], -1).reshape(-1, array.shape[axes[name]])
            own = seen.setdefault(name, Seen(rows[0], rows[0]))
            own.low, own.high = np.minimum(own.low, rows.min(0)), np.maximum(own.high, rows.max(0))
            own.rows.append(rows[generator.permutation(len(rows))[:count]])
    return seen


def _activations(graph: Path, names: Sequence[str], batches: Sequence[Arrays]) -> Iterator[Arrays]:
    model, options = onnx.load(graph, load_external_data=False), onnxruntime.SessionOptions()
    inputs, outputs = ({value.name for value in side} for side in (model.graph.input, model.graph.output))
    inner = [name for name in names if name not in inputs]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner if name not in outputs)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(graph.parent))
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    for batch in batches:
        values = batch | dict(zip(inner, session.run(inner, batch) if inner else (), strict=True))
        yield {name: values[name] for name in names}


def scaling_for(seen: Seen, weight: Array, grid: Grid, *, is_convolution: bool) -> Scaling:
    """Returns the scaling that changes the product least. `weight` is [input channels, any].

    A transformer's outliers sit in a few channels, and matter, so they are smoothed into the weights (SmoothQuant). A
    convolution's are rare values in any channel, so they are clipped.
    """
    rows, weight = np.concatenate(seen.rows), weight[:, :: -(-weight.shape[1] // SAMPLED_COLUMNS)]
    peaks, sizes = np.maximum(-seen.low, seen.high), np.abs(weight).max(1)
    peaks, sizes = (np.maximum(one, max(one.max() * 1e-3, TINY)) for one in (peaks, sizes))
    exact, candidates = rows @ weight, []
    for share, clip in [(0, clip) for clip in CLIPS] if is_convolution else [(share, 1) for share in SMOOTHINGS]:
        by = (peaks**share / sizes ** (1 - share) if share else np.ones_like(peaks)).astype(np.float32)
        scale, zero = grid.of_range(clip * float((seen.low / by).min()), clip * float((seen.high / by).max()))
        steps = grid.weight_scales(scaled := weight * by[:, None], 1)
        product = grid.activations(rows / by, scale, zero) @ (grid.rounded(scaled / steps) * steps)
        candidates.append((float(np.square(product - exact).sum()), Scaling(by if share else None, scale, zero)))
    return min(candidates, key=lambda pair: pair[0])[1]
