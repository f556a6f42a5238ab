"""The LLM run's `report.html`."""

from base64 import b64encode
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from markupsafe import Markup

from relax_app.sample_rows import shown_rows
from relax_app.saved_run import eval_rewards
from runkit import Section, read_config, read_metrics, read_preview, read_samples, table, write_report

_COLUMNS = ("media", "prompt", "branch", "response", "label", "reward", "rewards", "advantage", "status")
_WHERE_USED = ("media", "branch", "rewards")


def write_run_report(run: Path, summary: Mapping[str, str]) -> None:
    metrics = read_metrics(run)
    evaluated = [rewards for row in metrics if (rewards := eval_rewards(row))]
    results = {
        name: f"{evaluated[0].get(name, last):.3f} at first, {last:.3f} at last"
        for name, last in (evaluated[-1] if evaluated else {}).items()
    }
    steps = [row["step"] for row in metrics if (run / "samples" / f"{row['step']}.jsonl").exists()]
    write_report(
        run / "report.html",
        title=run.resolve().name,
        summary=results | dict(summary),
        metrics=metrics,
        headline=[*results, "rollout/reward"],
        sections=[_samples(run, step) for step in sorted({*steps[:1], *steps[-1:]})],
        config=read_config(run / "config.yaml").values,
    )


def _samples(run: Path, step: int) -> Section:
    """Earlier releases' rows lack media, turns and rewards."""
    rows = [
        row
        | {
            "media": Markup().join(_preview(run, item) for item in row.get("media", ())),
            "response": Markup().join(map(_turn, row.get("turns", ()))) or row["response"],
            "rewards": "\n".join(f"{name}={value:.3g}" for name, value in row.get("rewards", {}).items()),
            "status": f"{row['status']}\n{row.get('error') or ''}".strip(),
        }
        for row in shown_rows(read_samples(run, step))
    ]
    columns = [name for name in _COLUMNS if name not in _WHERE_USED or any(row.get(name) for row in rows)]
    return Section(f"Samples of step {step}", table(columns, ([row.get(name) for name in columns] for row in rows)))


def _preview(run: Path, item: Mapping[str, Any]) -> Markup:
    if not (content := read_preview(run, item.get("preview") or "")):
        return Markup("<p>({})</p>").format(item["kind"])
    encoded = b64encode(content).decode()
    if item["kind"] == "audio":
        return Markup('<audio controls src="data:audio/wav;base64,{}"></audio>').format(encoded)
    return Markup('<img alt="{0}" title="{0}" src="data:image/jpeg;base64,{1}">').format(item["kind"], encoded)


def _turn(turn: Mapping[str, Any]) -> Markup:
    style = "turn sampled" if turn.get("role") == "assistant" else "turn"
    return Markup('<div class="{}"><b>{}</b>{}</div>').format(style, turn.get("role"), turn.get("content"))
