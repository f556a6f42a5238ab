"""The user's own reward function."""

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle

from relax_core import InputError, Prompt, Sample, import_function
from relax_rollout.rewards.config import RewardConfig
from relax_rollout.rewards.conventions import Convention, Logged, convention_of
from relax_rollout.rewards.outcome import Failure, Outcome
from relax_rollout.rewards.pool import WorkerPool, WorkerTask
from relax_rollout.rewards.reward import Reward
from relax_rollout.rewards.signature import is_async
from relax_rollout.rewards.time_limit import time_limit


class CustomReward(Reward):
    """An async function runs on the event loop, and a plain one in a worker process."""

    settings = ("group_rm", "rm_url", "reward_key", "reward_timeout_score")  # Its `args` has every setting.

    def __init__(self, source: str | Callable[..., Any], config: RewardConfig, args: object, pool: WorkerPool) -> None:
        self._function = function = import_function(source) if isinstance(source, str) else source
        self._convention = convention_of(function, config, args)
        self.grouped, self.independent = self._convention.grouped, self._convention.independent
        self._timeout = config.reward_timeout
        self._pool = pool
        self._task = None if is_async(function) else _pack(source, self._convention)

    def check(self, prompt: Prompt) -> None:
        self._convention.check(prompt)

    async def __call__(self, samples: Sequence[Sample]) -> list[Outcome] | Failure:
        # Pass copies, so that the reward cannot change what is trained, and leave out the large arrays.
        copies = [
            replace(s, media=tuple(replace(m, inputs={}) for m in s.media), routed_experts=None, sampling_mask=None)
            for s in samples
        ]
        if self._task is not None:
            outcomes: list[Outcome] | Failure = await self._pool.run(self._task, copies)
            return outcomes
        logged: Logged = [{} for _ in samples]
        try:
            async with time_limit(self._timeout) as deadline:
                result = await self._convention.call(self._function, copies, logged)
        except Exception:
            if not deadline.expired():
                raise
        if deadline.expired():
            return Failure.timeout(self._convention.name, self._timeout)
        return self._convention.read(result, logged)


def _pack(source: str | Callable[..., Any], convention: Convention) -> WorkerTask:
    # cloudpickle sends a module's functions by name, which fails for a module that was loaded from a path.
    module = None if isinstance(source, str) else inspect.getmodule(getattr(source, "func", source))
    package = module.__name__.partition(".")[0] if module else "__main__"
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    by_value = package != "__main__" and not any(finder.find_spec(package, None) for finder in finders)
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        return WorkerTask(convention.name, partial(convention.load_in_worker, source))
    except Exception as error:
        raise InputError(
            f"Cannot send the reward {convention.name} and its args to a worker process: {error}. "
            "Create that object inside the function, or make the function async."
        ) from error
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)
