"""A run's evaluation scores."""

from pathlib import Path
from statistics import fmean
from typing import Any

from runkit import SavedRun, read_metrics

_BESIDE_A_LOSS = ("perplexity", "rejected_reward")


def eval_rewards(row: dict[str, Any]) -> dict[str, float]:
    """The `eval/NAME` rewards in a row of metrics, recognised by the `eval/NAME/response_length` beside each."""
    # A reward's extra keys may include `response_length` too, so skip them.
    names = [key for key in row if key.startswith("eval/") and "/reward/" not in key]
    return {key: row[key] for key in names if f"{key}/response_length" in row and row[key] is not None}


def eval_losses(row: dict[str, Any], metric: str = "loss") -> dict[str, float]:
    """The held-out losses of SFT or DPO in a row of metrics, or with `metric` another of their figures."""
    found = {key: value for key, value in row.items() if key.startswith("eval/") and key.endswith(f"/{metric}")}
    sets = {key: key.removesuffix(f"/{metric}") for key in found}
    # A reward's extra keys and its sources may have the same name, so look for what only a loss has beside it.
    return {key: found[key] for key, name in sets.items() if any(f"{name}/{own}" in row for own in _BESIDE_A_LOSS)}


def eval_scores(row: dict[str, Any]) -> dict[str, float]:
    """The figures that sum up an evaluation."""
    return eval_rewards(row) | eval_losses(row, "accuracy") | eval_losses(row)


def eval_names(run: SavedRun) -> list[str]:
    return list(dict.fromkeys(name for row in run.metrics for name in eval_scores(row)))


def best_step(run: Path, among: list[int]) -> int | None:
    """The earliest of these steps with the best mean evaluation: by reward, or else accuracy, and then loss."""
    rows = [row for row in read_metrics(run) if row["step"] in among and _merits(row)]
    # Means over other sets, from before a resume that changed them, cannot be compared.
    rows = [row for row in rows if _merits(row).keys() == _merits(rows[-1]).keys()]
    ranks = {row["step"]: (fmean(_merits(row).values()), -sum(eval_losses(row).values())) for row in rows}
    return max(ranks, key=ranks.__getitem__, default=None)


def _merits(row: dict[str, Any]) -> dict[str, float]:
    return eval_rewards(row) or eval_losses(row, "accuracy") or {key: -loss for key, loss in eval_losses(row).items()}
