"""A run's evaluation scores."""

from pathlib import Path
from statistics import fmean
from typing import Any

from runkit import read_metrics


def eval_rewards(row: dict[str, Any]) -> dict[str, float]:
    """A metrics row's `eval/NAME` figures. Each has a length beside it, which its other figures do not."""
    return {key: value for key, value in row.items() if f"{key}/response_length" in row}


def best_step(run: Path, among: list[int]) -> int | None:
    """The earliest of these steps with the highest mean evaluation reward."""
    rows = [row for row in read_metrics(run) if row["step"] in among and eval_rewards(row)]
    return max(rows, key=lambda row: fmean(eval_rewards(row).values()))["step"] if rows else None
