"""What a run's metrics say has gone wrong, in plain words."""

from runkit import SavedRun

HEADLINE = ("eval/success_rate", "eval/return", "gsp/r2")
"""The metrics by which a run is judged."""
_FLAT_SHARE = 0.1
# A team that carries the payload straight leaves a target under this share of its bound, which is mere jitter.
_JITTER_SHARE = 0.1
_ADVICE = (
    "Its messages may say little of the target, as --gsp-message proximity does away from obstacles, or the policy "
    "may act unlike those that it learned from. --eval-ablations shows whether the policy uses it."
)


def diagnose(run: SavedRun) -> list[str]:
    """Judges the latest evaluation. That of step 0 is skipped, as an untrained predictor is expected to be flat."""
    scored = [row for row in run.metrics if row["step"] and row.get("gsp/r2") is not None]
    if not scored:
        return []
    r2, predicted, true = (scored[-1][f"gsp/{name}"] for name in ("r2", "prediction_std", "label_std"))
    if predicted < _FLAT_SHARE * true:
        return [
            f"The predictor is flat: its output varies by {predicted:.2g}, and its target by {true:.2g}. {_ADVICE}"
        ]
    if r2 <= 0 and true >= _JITTER_SHARE * run.settings.get("gsp_min_max_action", 1):
        return [f"The predictor does no better than a constant: its R² is {r2:.2f}. {_ADVICE}"]
    return []
