"""Computes the positions of a chart's points and ticks. The template draws them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

WIDTH, HEIGHT = 460, 230
LEFT, RIGHT, TOP, BOTTOM = 56, 16, 12, 40

Point = tuple[float, float, str]  # with its tooltip


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: list[float]
    logarithmic: bool = False

    def share(self, value: float) -> float:
        low, high = self.ticks[0], self.ticks[-1]
        if self.logarithmic:
            return math.log(max(value, low) / low) / math.log(high / low)
        return (value - low) / (high - low)


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    series: Mapping[str, Sequence[Point]]
    limit: tuple[float, str] | None  # a horizontal line, and its label
    joined: bool

    def left(self, value: float) -> float:
        return round(LEFT + self.x.share(value) * (WIDTH - LEFT - RIGHT), 1)

    def top(self, value: float) -> float:
        return round(HEIGHT - BOTTOM - self.y.share(value) * (HEIGHT - TOP - BOTTOM), 1)


def chart(
    series: Mapping[str, Sequence[Point]],
    x_title: str,
    y_title: str,
    *,
    limit: tuple[float, str] | None = None,
    logarithmic: bool = False,
    joined: bool = False,
) -> Chart:
    xs = [x for points in series.values() for x, _, _ in points]
    ys = [*(y for points in series.values() for _, y, _ in points), *(limit or ())[:1]]
    return Chart(_linear(x_title, xs), (_logarithmic if logarithmic else _linear)(y_title, ys), series, limit, joined)


def _linear(title: str, values: Sequence[float]) -> Axis:
    most = max(values) or 1
    unit = 10.0 ** math.floor(math.log10(most / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if 5 * unit * factor >= most)
    if all(isinstance(value, int) for value in values):
        step = max(step, 1)
    return Axis(title, [step * index for index in range(math.ceil(most / step) + 1)])


def _logarithmic(title: str, values: Sequence[float]) -> Axis:
    """Returns a logarithmic axis for the values. A zero is drawn at the lowest tick."""
    positive = [value for value in values if value > 0]
    high = math.floor(math.log10(max(positive))) + 1
    low = max(min(math.floor(math.log10(min(positive))), high - (2 if len(positive) == len(values) else 7)), high - 10)
    stride = math.ceil((high - low) / 5)
    return Axis(title, [10.0**power for power in range(high, low - stride, -stride)][::-1], logarithmic=True)
