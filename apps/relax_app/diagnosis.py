"""What a run's metrics say has gone wrong, in plain words."""

from collections.abc import Iterator
from statistics import fmean

from relax_app.scores import eval_losses, eval_names
from relax_core import MOSTLY_NO_ANSWER, no_answer_warning
from runkit import SavedRun, read_samples, sample_steps

_STEPS_AVERAGED = 5
_MOSTLY_EQUAL = 0.9
_MOSTLY_TRUNCATED = 0.5
_COLLAPSED_ENTROPY_SHARE = 0.1
_GAP_GROWTH = 3
_OVERFITTED = 1.5
# In nats per token. bfloat16 rounding alone stays near 0.02, and a gap of 0.1 takes a ratio half-way to the PPO clip.
_NOTICEABLE_GAP, _LARGE_GAP = 0.02, 0.1
_SEE_THE_LOG = "The run's log shows one of them, and what the grader looks for."


def diagnose(run: SavedRun) -> list[str]:
    if run.settings.get("loss_type") in ("sft", "dpo"):
        return [*_no_answer_in_evaluation(run), *_overfitting(run)]
    # Missing answers explain equal rewards, so the general warning would only distract.
    about_rewards = list(_no_answer(run)) or list(_equal_rewards(run))
    checks = (_no_answer_in_evaluation, _truncation, _entropy_collapse, _logprob_gap, _reward_errors)
    return about_rewards + [warning for check in checks for warning in check(run)]


def _first_and_last(run: SavedRun, metric: str) -> tuple[float, float]:
    """The means of the first and the last few steps, which do not overlap. Zeros if it was never logged."""
    values = run.column(metric) or [0.0]
    count = max(1, min(_STEPS_AVERAGED, len(values) // 2))
    return fmean(values[:count]), fmean(values[-count:])


def _no_answer(run: SavedRun) -> Iterator[str]:
    _, share = _first_and_last(run, "rollout/no_answer")
    if share < MOSTLY_NO_ANSWER:
        return
    rows = (row for step in reversed(sample_steps(run.path)) for row in read_samples(run.path, step))
    if example := next((row for row in rows if row.get("answer_format") and row["answer"] is None), None):
        yield no_answer_warning(share, example["answer_format"], example["response"])
    else:  # Dynamic sampling drops such groups before they are stored.
        yield f"The grader found no answer in {share:.0%} of the latest responses. {_SEE_THE_LOG}"


def _no_answer_in_evaluation(run: SavedRun) -> Iterator[str]:
    for name in eval_names(run):
        if (shares := run.column(f"{name}/no_answer")) and shares[-1] >= MOSTLY_NO_ANSWER:
            yield f"The grader found no answer in {shares[-1]:.0%} of the responses of {name}. {_SEE_THE_LOG}"


def _overfitting(run: SavedRun) -> Iterator[str]:
    for name in dict.fromkeys(name for row in run.metrics for name in eval_losses(row)):
        if (losses := run.column(name))[-1] > _OVERFITTED * min(losses):
            yield (
                f"{name} has risen from {min(losses):.3g} to {losses[-1]:.3g}: the model is memorizing its training "
                "rows. Add rows, train for fewer steps, or take --checkpoint best."
            )


def _equal_rewards(run: SavedRun) -> Iterator[str]:
    settings = run.settings
    has_no_group_baseline = settings.get("advantage_estimator") in ("ppo", "reinforce_plus_plus")
    learns_otherwise = settings.get("opd_only_reward") or has_no_group_baseline
    _, share = _first_and_last(run, "rollout/groups_without_variance")
    if share >= _MOSTLY_EQUAL and not learns_otherwise:
        yield (
            f"Rewards are all equal in {share:.0%} of the latest groups, and such groups teach nothing. The mean "
            f"reward is {_first_and_last(run, 'rollout/reward')[1]:.3g}. If that is the best there is, use harder "
            "prompts. Otherwise check the reward against the samples, or raise --n-samples-per-prompt."
        )


def _truncation(run: SavedRun) -> Iterator[str]:
    _, share = _first_and_last(run, "rollout/truncated")
    if share > _MOSTLY_TRUNCATED:
        yield (
            f"Responses are mostly truncated: {share:.0%} of the latest ones hit the length limit, so the reward sees "
            "unfinished answers. Raise --rollout-max-response-len, or check that the model has its chat template."
        )


def _entropy_collapse(run: SavedRun) -> Iterator[str]:
    first, last = _first_and_last(run, "train/entropy")
    if last < _COLLAPSED_ENTROPY_SHARE * first:
        yield (
            f"Entropy has collapsed from {first:.3g} to {last:.3g}: the model now gives nearly the same response "
            "every time, and has stopped exploring. Unless the task is solved, lower --lr, or raise --eps-clip-high "
            "or --entropy-coef."
        )


def _logprob_gap(run: SavedRun) -> Iterator[str]:
    first, last = _first_and_last(run, "train/logprob_gap")
    has_grown = last > max(_NOTICEABLE_GAP, _GAP_GROWTH * first)
    if has_grown or last > _LARGE_GAP:
        yield (
            f"The log-prob gap {f'has grown from {first:.2g} to' if has_grown else 'is large, at'} {last:.2g}: the "
            "engine samples from another policy than the one being trained. Lower --max-staleness or --lr, or "
            "correct for it with --use-tis."
        )


def _reward_errors(run: SavedRun) -> Iterator[str]:
    if errors := sum(run.column("rollout/reward_errors")):
        yield f"{errors:,.0f} reward(s) failed. The files under samples/ give each one's error."
    if faults := sum(run.column("rollout/sample_faults")):
        yield f"The reward blamed {faults:,.0f} sample(s), which were scored. The files under samples/ say why."
