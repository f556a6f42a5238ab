"""Drop groups that are not worth training on."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from relax_core import GroupFilter, InputError, RunError, Sample, Settings, import_function
from relax_rollout.rewards.outcome import Failure
from relax_rollout.rewards.signature import describe, is_async, takes_args

_MIN_STD = 1e-6


class FilterConfig(Settings):
    """Filters"""

    dynamic_sampling: bool = False
    """Drop groups whose rewards are all the same, since they give no gradient, and sample others in their place."""

    dynamic_sampling_filter_path: str | None = None
    """Your own group filter, as package.module.function or file.py:function. It takes (args, samples) or (samples)
    and returns whether to keep the group."""


def build_filter(config: FilterConfig, *, args: object = None) -> GroupFilter | None:
    """The filter that the config asks for. With both set, the user's sees only groups whose rewards vary."""
    if not (path := config.dynamic_sampling_filter_path):
        return _no_reward_variance if config.dynamic_sampling else None
    if is_async(function := import_function(path)):
        raise InputError(f"The filter {describe(function)} is async. Make it a plain function.")
    custom = partial(_custom_filter, path, partial(function, args) if takes_args(function, "samples") else function)
    if config.dynamic_sampling:
        return lambda samples: _no_reward_variance(samples) or custom(samples)
    return custom


def _no_reward_variance(samples: Sequence[Sample]) -> str | None:
    """DAPO's dynamic sampling."""
    rewards = [sample.reward for sample in samples if sample.reward is not None]
    return None if len(rewards) > 1 and np.std(rewards, ddof=1) > _MIN_STD else "no_reward_variance"


def _custom_filter(path: str, function: Callable[[list[Sample]], Any], samples: Sequence[Sample]) -> str | None:
    try:
        verdict = function(list(samples))
    except Exception as error:
        raise RunError(f"The filter {path} raised {Failure.from_exception(error)}") from error
    keep = getattr(verdict, "keep", verdict)
    if getattr(keep, "ndim", None) == 0:  # A NumPy or torch boolean.
        keep = keep.item()
    if not isinstance(keep, bool):  # Otherwise a forgotten return would drop every group.
        raise RunError(f"The filter {path} returned {verdict!r}, not a bool or an object with .keep.")
    return None if keep else str(getattr(verdict, "reason", None) or "custom_filter")
