"""The LLM run's `report.html`."""

import logging
from pathlib import Path

from relax_app.config import TrainConfig
from relax_app.diagnosis import diagnose
from relax_app.layering import without_retired
from relax_app.sample_browser import sample_sections
from relax_app.scores import eval_names
from runkit import CONFIG, SavedRun, read_config, resolve, write_report
from runkit.sweep import Results, runs_of, write_sweep_report

logger = logging.getLogger(__name__)

_SCRIPT = Path(__file__).parent / "templates" / "sample_browser.js"


def write_run_report(path: Path) -> list[str]:
    """Returns its warnings, which are logged too."""
    run = SavedRun.read(path)
    results = {
        name: f"{values[0]:.3f} at first, {values[-1]:.3f} at last"
        for name in eval_names(run)
        if (values := run.column(name))
    }
    sections = sample_sections(run)
    for warning in (warnings := diagnose(run)):
        logger.warning("%s", warning)
    write_report(
        path / "report.html",
        title=path.resolve().name,
        summary=results | run.plan,
        warnings=warnings,
        metrics=run.metrics,
        headline=headline(run),
        sections=sections,
        config=run.settings,
        script=_SCRIPT.read_text(encoding="utf-8") if sections else "",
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
