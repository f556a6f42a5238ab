"""The LLM run's `report.html`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from relax_app.saved_run import eval_rewards
from runkit import Section, read_config, read_metrics, read_samples, table, write_report

_COLUMNS = ("prompt", "response", "label", "reward", "advantage", "status")
_SAMPLES_SHOWN = 16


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
        sections=[_samples(step, read_samples(run, step)) for step in sorted({*steps[:1], *steps[-1:]})],
        config=read_config(run / "config.yaml").values,
    )


def _samples(step: int, rows: list[dict[str, Any]]) -> Section:
    shown = rows[:: max(1, len(rows) // _SAMPLES_SHOWN)][:_SAMPLES_SHOWN]
    return Section(f"Samples of step {step}", table(_COLUMNS, ([row[column] for column in _COLUMNS] for row in shown)))
