import math
import re
from itertools import pairwise

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from runkit import Section, table, write_report
from runkit.chart import MAX_POINTS, chart_of, plottable


@pytest.fixture
def render(tmp_path):
    def render(**given):
        write_report(
            tmp_path / "report.html", **{"title": "Run", "summary": {}, "metrics": [], "headline": []} | given
        )
        return (tmp_path / "report.html").read_text(encoding="utf-8")

    return render


def test_report_text_stays_text(render):
    text = "<script>\n\ud800"
    page = render(
        title=text,
        summary={text: text},
        metrics=[{"step": 0, f"{text}/x": 1}],
        lead=Section(text, text),
        references={f"{text}/x": {text: 2}},
        sections=[Section(text, table([text], [[text]])), Section("Plain", text)],
        config={"prompt": "<script>"},
    )
    assert "<script" not in page
    assert "<td><div>&lt;script&gt;\n" in page


def test_report_orders_headline_groups_sections_config(render):
    metrics = [
        {"step": 1, "seconds": 1, "train/loss": 1, "perf/rate": 5, "train/norm": math.nan, "empty": None},
        {"step": 2, "seconds": 2, "train/norm": 2, "eval/score": 0.5},
    ]
    page = render(
        metrics=metrics,
        headline=["absent", "eval/score"],
        sections=[Section("Samples", table([], []))],
        config={"a": 1},
    )
    found = re.findall("(?:<h2>|<figcaption><span>)([^<]+)", page)
    assert found == ["eval/score", "train", "train/loss", "train/norm", "perf", "perf/rate", "Samples", "Config"]


def test_report_says_when_there_are_no_metrics(render):
    assert "No metrics" in render(headline=["eval/score"])


@settings(deadline=None, database=None)
@given(st.lists(st.floats().filter(plottable), min_size=1, max_size=5))
@example([0.0])
@example([3e-5, 3e-5])
@example([1.0, 1.0000001])
@example([0.0, 5e-324])
def test_chart_keeps_points_in_frame_and_labels_distinct(values):
    chart = chart_of("m", list(enumerate(values)), (0, len(values) - 1), width=340, height=180)
    assert len(chart.dots) == len(values)
    assert all(0 < x < 340 and 0 < y < 180 for x, y in chart.line)
    for axis in (chart.x, chart.y):
        assert 2 <= len({text for _, text in axis.labels}) == len(axis.ticks) <= 7


def test_chart_downsamples_a_long_run_but_keeps_its_spike():
    points = [(step, 100 if step == 12_345 else 0) for step in range(50_000)]
    chart = chart_of("m", points, (0, 49_999), width=340, height=180)
    assert len(chart.line) <= MAX_POINTS
    assert min(y for _, y in chart.band) == chart.y.pixel(100)
    assert [text for _, text in chart.x.labels] == ["0", "10k", "20k", "30k", "40k", "50k"]


def test_report_puts_the_lead_first_and_references_on_their_own_curves(render):
    page = render(
        lead=Section("Result", "It won."),
        warnings=["Careful"],
        summary={"Task": "x"},
        metrics=[{"step": 0, "a": 0, "b": 0, "c": 0}],
        headline=["a"],
        references={"a": {"high": 1}, "c": {"low": -1, "lost": math.nan}, "absent": {"high": 1}},
    )
    assert page.index("It won.") < page.index("Careful") < page.index("<dt>Task") < page.index("<figure>")
    assert [re.findall(r">(\w+) <tspan", figure) for figure in page.split("<figure>")[1:]] == [["high"], [], ["low"]]


def test_chart_widens_its_axis_for_a_near_reference_but_not_for_a_far_one():
    references = {"near": 25.0, "far below": -9000.0, "far above": 500.0}
    chart = chart_of("m", [(0, 10), (1, 20)], (0, 1), width=340, height=180, references=references)
    assert (chart.y.ticks[0], chart.y.ticks[-1]) == (10, 25)
    placed = [(each.text, each.y) for each in chart.references]
    assert placed == [("25", chart.y.end), ("↓ -9,000", None), ("↑ 500", None)]


def test_chart_shows_every_reference_beside_a_flat_curve():
    chart = chart_of("m", [(0, 0), (1, 0)], (0, 1), width=340, height=180, references={"best": 1, "worst": 0})
    assert [each.y for each in chart.references] == [chart.y.end, chart.y.start]


@settings(deadline=None, database=None)
@given(st.lists(st.floats(), max_size=3))
@example([0.0, 0.0, 0.0])
@example([1e299, -1e299])
def test_chart_keeps_the_curve_readable_and_reference_labels_apart(levels):
    references = {str(index): level for index, level in enumerate(levels)}
    chart = chart_of("m", [(0, 0), (1, 1)], (0, 1), width=340, height=180, references=references)
    assert chart.line[0][1] - chart.line[1][1] >= (chart.y.start - chart.y.end) / 7
    heights = sorted(each.label_y for each in chart.references)
    assert all(chart.y.end < height < chart.y.start for height in heights)
    assert all(lower - upper > 30 for upper, lower in pairwise(heights))
