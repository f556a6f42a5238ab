"""The LLM run's `report.html`."""

import logging
from base64 import b64encode
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from markupsafe import Markup

from relax_app.config import TrainConfig
from relax_app.diagnosis import diagnose
from relax_app.layering import without_retired
from relax_app.sample_rows import shown_rows
from relax_app.scores import eval_names
from runkit import CONFIG, SavedRun, Section, read_config, read_preview, read_samples, resolve, table, write_report
from runkit.sweep import Results, runs_of, write_sweep_report

logger = logging.getLogger(__name__)

_COLUMNS = ("media", "prompt", "branch", "response", "answer", "label", "reward", "rewards", "advantage", "status")
_WHERE_USED = ("media", "branch", "answer", "rewards")


def write_run_report(path: Path) -> list[str]:
    """Returns its warnings, which are logged too."""
    run = SavedRun.read(path)
    results = {
        name: f"{values[0]:.3f} at first, {values[-1]:.3f} at last"
        for name in eval_names(run)
        if (values := run.column(name))
    }
    steps = [row["step"] for row in run.metrics if (path / "samples" / f"{row['step']}.jsonl").exists()]
    for warning in (warnings := diagnose(run)):
        logger.warning("%s", warning)
    write_report(
        path / "report.html",
        title=path.resolve().name,
        summary=results | run.plan,
        warnings=warnings,
        metrics=run.metrics,
        headline=headline(run),
        sections=[_samples(path, step) for step in sorted({*steps[:1], *steps[-1:]})],
        config=run.settings,
    )
    return warnings


def redraw(run: SavedRun) -> list[str]:
    """`train-llm report`: write a run's or a sweep's report again. Returns its warnings."""
    if not any(map(run.settings.get, ("seeds", "grid", "tests"))):
        return write_run_report(run.path)
    from relax_app.sweep import LlmSweep  # It brings in torch.

    app = LlmSweep()
    runs = runs_of(app, resolve(TrainConfig, without_retired(read_config(run.path / CONFIG))))
    write_sweep_report(app, run.path, runs, Results(run.path))
    return []


def headline(run: SavedRun) -> list[str]:
    return [
        *eval_names(run),
        "rollout/reward" if run.settings.get("loss_type") not in ("sft", "dpo") else "train/loss",
    ]


def _samples(run: Path, step: int) -> Section:
    rows = [
        row
        | {
            "media": Markup().join(_preview(run, item) for item in row["media"]),
            "response": Markup().join(map(_turn, row["turns"])) or row["response"],
            "rewards": _breakdown(row),
            "status": f"{row['status']}\n{row['error'] or ''}".strip(),
        }
        for row in shown_rows(read_samples(run, step))
    ]
    columns = [name for name in _COLUMNS if name not in _WHERE_USED or any(row.get(name) for row in rows)]
    return Section(f"Samples of step {step}", table(columns, ([row.get(name) for name in columns] for row in rows)))


def _breakdown(row: Mapping[str, Any]) -> str:
    values = row["rewards"] | row.get("reward_extras", {})  # Samples stored in format 1 have no extras.
    return "\n".join(
        f"{name}={f'{value:.3g}' if isinstance(value, float) else value}" for name, value in values.items()
    )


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
