"""Several series with their intervals, as one SVG image for a file of its own or a report."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from markupsafe import Markup

from runkit.chart import Axis, step_ticks, value_ticks
from runkit.report import template


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


Series = Mapping[str, Mapping[Any, Estimate]]
"""By name, and then by step or by category."""

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#333333", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8c6d31")
_DASHES = ("none", "7 4", "2 3")
_WIDTH, _PANEL_HEIGHT, _LEGEND_LINE, _LETTER = 1080, 290, 22, 7


@dataclass(frozen=True)
class _Panel:
    title: str
    top: int
    left: int
    right: int
    y: Axis
    x_labels: list[tuple[float, str]]
    marks: dict[str, list[tuple[float, float, float, float]]]
    """The pixels of x, the mean, the low end and the high end."""
    joined: bool


def comparison_plot(curves: Mapping[str, Series], categories: Mapping[str, Series], *, names: Sequence[str]) -> Markup:
    """A panel for each title: `curves` two to a row, then `categories` at full width.

    A series has the colour of its place in `names`.
    """
    column = min(_WIDTH, 44 + _LETTER * max(map(len, names), default=0))
    columns = _WIDTH // column
    legend = {name: (16 + n % columns * column, 22 + n // columns * _LEGEND_LINE) for n, name in enumerate(names)}
    top = 14 + math.ceil(len(names) / columns) * _LEGEND_LINE
    panels = []
    for n, (title, series) in enumerate(curves.items()):
        panels.append(_curve_panel(title, series, top + n // 2 * _PANEL_HEIGHT, n % 2 * _WIDTH // 2))
    top += math.ceil(len(curves) / 2) * _PANEL_HEIGHT
    for title, series in categories.items():
        panels.append(_category_panel(title, series, top, names))
        top += _PANEL_HEIGHT
    colours = {name: _COLOURS[n % len(_COLOURS)] for n, name in enumerate(names)}
    dashes = {name: _DASHES[n // len(_COLOURS) % len(_DASHES)] for n, name in enumerate(names)}
    svg = template("comparison.svg.jinja")
    return Markup(svg.render(width=_WIDTH, height=top, legend=legend, colours=colours, dashes=dashes, panels=panels))


def _curve_panel(title: str, series: Series, top: int, edge: int) -> _Panel:
    steps = [step for points in series.values() for step in points]
    left, right, y = edge + 64, edge + _WIDTH // 2 - 24, _value_axis(series, top)
    x = Axis(step_ticks(min(steps), max(steps)), left, right)
    marks = {
        name: [_mark(x.pixel(step), y, points[step]) for step in sorted(points)] for name, points in series.items()
    }
    return _Panel(title, top, left, right, y, x.labels, marks, joined=True)


def _category_panel(title: str, series: Series, top: int, names: Sequence[str]) -> _Panel:
    labels = list(dict.fromkeys(label for points in series.values() for label in points))
    left, right, y = 64, _WIDTH - 24, _value_axis(series, top)
    slot = (right - left) / len(labels)
    centres = {label: left + (n + 0.5) * slot for n, label in enumerate(labels)}
    shifts = {name: ((n + 0.5) / len(names) - 0.5) * 0.6 * slot for n, name in enumerate(names)}
    marks = {
        name: [_mark(centres[label] + shifts[name], y, estimate) for label, estimate in points.items()]
        for name, points in series.items()
    }
    return _Panel(title, top, left, right, y, [(round(x, 1), label) for label, x in centres.items()], marks, False)


def _value_axis(series: Series, top: int) -> Axis:
    values = [value for points in series.values() for estimate in points.values() for value in estimate]
    return Axis(value_ticks(min(values), max(values)), top + _PANEL_HEIGHT - 36, top + 34)


def _mark(x: float, y: Axis, estimate: Estimate) -> tuple[float, float, float, float]:
    return round(x, 1), y.pixel(estimate.mean), y.pixel(estimate.low), y.pixel(estimate.high)
