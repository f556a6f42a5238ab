"""The geometry of one curve. The report's template draws it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

Point = tuple[float, float]

MAX_POINTS = 400
_MAX_DOTS = 40
# Beyond this, the span of an axis could overflow.
_LARGEST = 1e300
# A reference widens the value axis only while the curve keeps this share of the range.
_LEAST_CURVE_SHARE = 0.25
_LABEL_HEIGHT = 32


@dataclass(frozen=True)
class Axis:
    ticks: list[float]
    start: float
    end: float
    """`start` and `end` are the pixels of the first and the last tick."""

    def pixel(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def labels(self) -> list[tuple[float, str]]:
        """Each tick's pixel and text, with as many digits as it takes to write the ticks exactly."""
        largest = max(abs(self.ticks[0]), abs(self.ticks[-1]))
        spacing = self.ticks[1] - self.ticks[0]
        digits = max(4, math.ceil(math.log10(largest / spacing)) + 1)
        units = ((1e12, 1.0, ""), (1e9, 1e9, "G"), (1e6, 1e6, "M"), (1e4, 1e3, "k"), (0.0, 1.0, ""))
        unit, suffix = next((unit, suffix) for least, unit, suffix in units if largest >= least)
        return [(self.pixel(tick), f"{tick / unit:.{digits}g}{suffix}" if tick else "0") for tick in self.ticks]


@dataclass(frozen=True)
class Reference:
    """A level to compare the curve with, such as a baseline's score."""

    name: str
    text: str
    """The value, after an arrow if it lies beyond the axis."""
    y: float | None
    """The line's pixel. A value beyond the axis has a label but no line."""
    label_y: float


@dataclass(frozen=True)
class Chart:
    name: str
    latest: str
    width: int
    height: int
    x: Axis
    y: Axis
    line: list[Point]
    band: list[Point]
    """For a run too long to draw point by point, the outline of the range that `line` averages."""
    dots: list[Point]
    references: list[Reference]


def format_number(value: float) -> str:
    """Four significant digits, but whole numbers in the thousands are written out."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"


def plottable(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < _LARGEST


def chart_of(
    name: str,
    points: Sequence[Point],
    steps: Point,
    *,
    width: int,
    height: int,
    references: Mapping[str, float] | None = None,
) -> Chart:
    """Place `points`, which are (step, value) in order of step, on an axis that covers `steps`."""
    levels = {label: value for label, value in (references or {}).items() if plottable(value)}
    values = [value for _, value in points]
    y = Axis(value_ticks(*_range_with(levels, min(values), max(values))), height - 26, 10)
    placed = _placed(levels, y)
    left = 14 + 7 * max(4, *(len(text) for _, text in y.labels))
    right = 20 + 8 * max((len(text) for each in placed for text in (each.name, each.text)), default=0)
    x = Axis(step_ticks(*steps), left, width - min(right, width // 3))

    buckets = downsampled(points)
    line, lows, highs = ([(x.pixel(bucket[0]), y.pixel(bucket[part])) for bucket in buckets] for part in (1, 2, 3))
    band = highs + lows[::-1] if len(buckets) < len(points) else []
    dots = line if len(points) <= _MAX_DOTS else []
    return Chart(name, format_number(values[-1]), width, height, x, y, line, band, dots, placed)


def _range_with(levels: Mapping[str, float], low: float, high: float) -> Point:
    """The curve's range, widened to each level, nearest first, that does not flatten the curve."""
    span, middle = high - low, (low + high) / 2
    is_flat = _is_constant(low, high)
    for level in sorted(levels.values(), key=lambda level: abs(level - middle)):
        if is_flat or span >= _LEAST_CURVE_SHARE * (max(high, level) - min(low, level)):
            low, high = min(low, level), max(high, level)
    return low, high


def _placed(levels: Mapping[str, float], y: Axis) -> list[Reference]:
    """Each label is as near to its line as it can be without covering another."""
    pixels = {name: y.pixel(value) for name, value in levels.items()}
    downwards = sorted(levels, key=lambda name: -levels[name])
    label_ys, free = {}, y.end + 6
    for name in downwards:
        label_ys[name] = max(pixels[name], free)
        free = label_ys[name] + _LABEL_HEIGHT
    free = y.start - 8
    for name in reversed(downwards):
        label_ys[name] = min(label_ys[name], free)
        free = label_ys[name] - _LABEL_HEIGHT
    placed = []
    for name, pixel in pixels.items():
        arrow = "↑ " if pixel < y.end else "↓ " if pixel > y.start else ""
        text = arrow + format_number(levels[name])
        placed.append(Reference(name, text, None if arrow else pixel, round(label_ys[name], 1)))
    return placed


def downsampled(points: Sequence[Point]) -> list[tuple[float, float, float, float]]:
    """At most MAX_POINTS buckets of consecutive points, each as its mean step and its mean, min and max value."""
    size = math.ceil(len(points) / MAX_POINTS)
    buckets = (zip(*points[first : first + size], strict=True) for first in range(0, len(points), size))
    return [(fmean(steps), fmean(values), min(values), max(values)) for steps, values in buckets]


def step_ticks(first: float, last: float) -> list[float]:
    return _ticks(first, max(last, first + 1), least_spacing=1)


def value_ticks(low: float, high: float) -> list[float]:
    if _is_constant(low, high):
        largest = max(abs(low), abs(high))
        margin = largest / 10 if largest > 1 / _LARGEST else 1.0
        low, high = low - margin, high + margin
    return _ticks(low, high)


def _is_constant(low: float, high: float) -> bool:
    """Whether the two differ by no more than rounding."""
    return high - low <= max(max(abs(low), abs(high)) * 1e-9, 1 / _LARGEST)


def _ticks(low: float, high: float, least_spacing: float = 0.0) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten that enclose the range."""
    rough = max((high - low) / 5, least_spacing)
    power = 10.0 ** math.floor(math.log10(rough))
    spacing = power * next((factor for factor in (1, 2, 5) if factor * power >= rough), 10)
    first, last = math.floor(low / spacing + 1e-6), math.ceil(high / spacing - 1e-6)
    return [index * spacing for index in range(first, last + 1)]
