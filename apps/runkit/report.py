"""`report.html`: one file that needs no network."""

import hashlib
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from markupsafe import Markup
from pydantic_core import to_jsonable_python

from runkit.atomic import write_atomically
from runkit.chart import Chart, Point, chart_of, format_number, plottable
from runkit.errors import UsageError
from runkit.ownership import REPORT, may_replace
from runkit.schema import spell
from runkit.secrets import redacted, scrubbed

if TYPE_CHECKING:
    import jinja2

_TABLE = Markup('<div class="table"><table><thead><tr>{}</tr></thead><tbody>{}</tbody></table></div>')


@dataclass(frozen=True)
class Section:
    title: str
    html: Markup
    """Inserted without escaping. A plain string is escaped."""


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    """A table whose cells are escaped, unless they are Markup, and keep their line breaks."""
    head = Markup().join(Markup("<th>{}</th>").format(column) for column in columns)
    body = Markup().join(Markup("<tr>{}</tr>\n").format(Markup().join(map(_cell, row))) for row in rows)
    return _TABLE.format(head, body)


def _cell(value: object) -> Markup:
    if isinstance(value, int | float):
        return Markup('<td class="number">{}</td>').format(format_number(value) if isinstance(value, float) else value)
    return Markup("<td><div>{}</div></td>").format("" if value is None else value)


def write_report(
    path: str | Path,
    *,
    title: str,
    summary: Mapping[str, str],
    lead: Section | None = None,
    warnings: Sequence[str] = (),
    metrics: Sequence[Mapping[str, Any]] | None = None,
    headline: Sequence[str] = (),
    references: Mapping[str, Mapping[str, float]] | None = None,
    sections: Sequence[Section] = (),
    config: Mapping[str, Any] | None = None,
    script: str = "",
) -> None:
    """Write the lead, warnings, summary, a curve for each metric (`headline` first), the sections and the config.

    `references` gives, for a metric, the named levels to draw across its curve.
    The page's content security policy lets it load nothing, and run nothing but `script`.
    """
    check_replaceable(Path(path))
    summary, warnings = scrubbed(dict(summary)), scrubbed(list(warnings))
    series = series_of(metrics or [])
    all_steps = [row["step"] for row in metrics or []]
    steps = (min(all_steps, default=0), max(all_steps, default=0))

    def chart(name: str, width: int, height: int) -> Chart:
        levels = (references or {}).get(name)
        return chart_of(name, series.pop(name), steps, width=width, height=height, references=levels)

    large = [chart(name, 540, 280) for name in headline if name in series]
    groups: dict[str, list[Chart]] = defaultdict(list)
    for name in list(series):
        prefix = name.partition("/")[0] if "/" in name else "other"
        groups[prefix].append(chart(name, 340, 180))
    if config:
        settings = [(key, spell(to_jsonable_python(value, fallback=str))) for key, value in redacted(config).items()]
        sections = [*sections, Section("Config", table(("Setting", "Value"), settings))]
    parts = {"headline": large, "groups": groups, "sections": sections, "expects_curves": metrics is not None}
    parts |= {"script": Markup(script), "script_hash": b64encode(hashlib.sha256(script.encode()).digest()).decode()}
    write_atomically(
        path, template("report.html.jinja").render(title=title, lead=lead, summary=summary, warnings=warnings, **parts)
    )


def check_replaceable(path: Path) -> None:
    if not may_replace(path, REPORT):
        raise UsageError(f"{path} is not a report that this program wrote, and would be replaced. Move it away")


@cache
def template(name: str, package: str = "runkit") -> "jinja2.Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(name)


def series_of(metrics: Sequence[Mapping[str, Any]]) -> dict[str, list[Point]]:
    series: dict[str, list[Point]] = defaultdict(list)
    for row in sorted(metrics, key=lambda row: row["step"]):
        for name, value in row.items():
            if name not in ("step", "seconds") and plottable(value):
                series[name].append((row["step"], value))
    return dict(series)
