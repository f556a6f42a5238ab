"""A run's evaluation scores."""

from pathlib import Path
from statistics import fmean
from typing import Any

from runkit import SavedRun, read_metrics


def eval_rewards(row: dict[str, Any]) -> dict[str, float]:
    """The `eval/NAME` rewards in a row of metrics, recognised by the `eval/NAME/response_length` beside each."""
    # A reward's extra keys may include `response_length` too, so skip them.
    names = [key for key in row if key.startswith("eval/") and "/reward/" not in key]
    return {key: row[key] for key in names if f"{key}/response_length" in row and row[key] is not None}


def eval_names(run: SavedRun) -> list[str]:
    return list(dict.fromkeys(name for row in run.metrics for name in eval_rewards(row)))


def best_step(run: Path, among: list[int]) -> int | None:
    """The earliest of these steps with the highest mean evaluation reward, on the sets that were evaluated last."""
    rows = [row for row in read_metrics(run) if row["step"] in among and eval_rewards(row)]
    # Means over other sets, from before a resume that changed them, cannot be compared.
    rows = [row for row in rows if eval_rewards(row).keys() == eval_rewards(rows[-1]).keys()]
    return max(rows, key=lambda row: fmean(eval_rewards(row).values()))["step"] if rows else None
