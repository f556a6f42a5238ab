"""One sample as a row of the report's table. What a model or a data file wrote is escaped, and cut if it is long."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from relax_app.sample_rows import Row
from runkit import read_preview

_LONG, _SHORT, _NAME = 2400, 600, 80
_MOST_TURNS, _MOST_MEDIA = 12, 8
_ROW = Markup(
    '<tr data-step="{step}" data-set="{set}" data-source="{source}" data-prompt="{id}" data-status="{status}" '
    'data-reward="{reward}" data-mean="{mean}"><td><b>{step}</b><small>{where}</small>{branch}</td>'
    '<td><button title="Follow this prompt">{short_id}</button>{media}<div>{prompt}</div></td>'
    "<td><div>{response}</div></td><td>{label}</td><td>{scores}</td><td><div>{outcome}</div></td></tr>\n"
)


def table_row(run: Path, step: int, row: Row, mean: float | None = None) -> Markup:
    """`mean` is the prompt's mean reward in this evaluation."""
    source, held_out = (
        _cut(name or "", _NAME) for name in (row.get("data_source") or row.get("source"), row.get("set"))
    )
    values = (row.get("rewards") or {}) | (row.get("reward_extras") or {})
    breakdown = "\n".join(f"{name}={_number(value)}" for name, value in values.items())
    status, fault = row.get("side") or row.get("status", ""), row.get("fault")
    return _ROW.format(
        step=step,
        set=held_out,
        source=source,
        id=row["prompt_id"],
        short_id=row["prompt_id"][-8:],
        status="at fault" if fault else status,
        reward="" if row.get("reward") is None else row["reward"],
        mean="" if mean is None else mean,
        where="\n".join(dict.fromkeys(["evaluation" if held_out else "training", held_out or source, source])),
        branch=_labelled(branch=row.get("branch")),
        media=Markup().join(_preview(run, item) for item in row.get("media", [])[:_MOST_MEDIA]),
        prompt=_cut(row["prompt"], 2 * _SHORT),
        response=_turns(row.get("turns") or []) or _cut(row["response"], _LONG),
        label=_labelled(label=row.get("label"), answer=row.get("answer")),
        scores=_labelled(reward=_number(row.get("reward")), advantage=_number(row.get("advantage")), parts=breakdown),
        outcome=_cut("\n".join(filter(None, [status, row.get("error"), fault and f"at fault: {fault}"])), _SHORT),
    )


def _cut(value: object, most: int) -> str:
    """Keeps more of the end, where the question and the answer usually are."""
    if len(text := str(value)) <= most:
        return text
    return f"{text[: most // 3]} […{len(text) - most:,} characters left out…] {text[most // 3 - most :]}"


def _number(value: object) -> object:
    return f"{value:.3g}" if isinstance(value, float) else value


def _labelled(**values: object) -> Markup:
    shown = {name: _cut(value, _SHORT) for name, value in values.items() if value not in (None, "")}
    return Markup().join(Markup('<div data-name="{}">{}</div>').format(*each) for each in shown.items())


def _preview(run: Path, item: Mapping[str, Any]) -> Markup:
    if not (content := read_preview(run, item.get("preview") or "")):
        return Markup("<p>({})</p>").format(item["kind"])
    encoded = b64encode(content).decode()
    if item["kind"] == "audio":
        return Markup('<audio controls preload="none" src="data:audio/wav;base64,{}"></audio>').format(encoded)
    return Markup('<img alt="{0}" title="{0}" src="data:image/jpeg;base64,{1}">').format(item["kind"], encoded)


def _turns(turns: Sequence[Mapping[str, Any]]) -> Markup:
    if (extra := len(turns) - _MOST_TURNS) > 0:
        gap = {"role": "…", "content": f"{extra:,} turns left out"}
        turns = [*turns[: _MOST_TURNS // 2], gap, *turns[-_MOST_TURNS // 2 :]]
    most = max(_SHORT, _LONG // max(len(turns), 1))
    return Markup().join(
        Markup('<div class="{}"><b>{}</b>{}</div>').format(
            "turn sampled" if turn.get("role") == "assistant" else "turn",
            _cut(turn.get("role"), _NAME),
            _cut(turn.get("content"), most),
        )
        for turn in turns
    )
