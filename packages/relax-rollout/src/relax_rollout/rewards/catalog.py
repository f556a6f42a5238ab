"""Decide which reward scores a row, and build each reward once."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from relax_core.errors import InputError, suggest
from relax_core.sample import Sample
from relax_rollout.rewards.builtin import BuiltinReward
from relax_rollout.rewards.config import RewardConfig
from relax_rollout.rewards.custom import CustomReward
from relax_rollout.rewards.outcome import Failure, Outcome
from relax_rollout.rewards.pool import WorkerPool
from relax_rollout.rewards.remote import RemoteReward
from relax_rollout.rewards.rules import RULES

logger = logging.getLogger(__name__)

_BOXED = "boxed_"
_REMOTE = "remote_rm"


class Reward(Protocol):
    grouped: bool
    """Whether a call takes a whole group. Otherwise it takes one sample."""

    def check_label(self, label: object) -> None:
        """Raise InputError for a label that no response could match."""
        ...

    async def __call__(self, samples: Sequence[Sample]) -> list[Outcome] | Failure:
        """An outcome for each sample, or one failure for them all."""
        ...


class Catalog:
    """A run's rewards, and the worker pool that they share."""

    def __init__(self, config: RewardConfig, args: object, function: Callable[..., Any] | None) -> None:
        if config.rm_type and config.custom_rm_path:
            raise InputError("Both --rm-type and --custom-rm-path are set. Choose one.")
        self._config = config
        self._args = args
        self._pool = WorkerPool(config.reward_workers, config.reward_timeout)
        self._built: dict[tuple[str, str], Reward] = {}
        self._default = self._named_in({"rm_type": config.rm_type, "custom_rm_path": config.custom_rm_path})
        if function is not None:
            self._default = CustomReward(function, config, args, self._pool)
        elif config.group_rm and config.rm_type:
            logger.warning("--group-rm applies to your own rewards. %s scores each sample alone.", config.rm_type)

    def choose(self, metadata: Mapping[str, Any]) -> Reward:
        """The row's own reward, or else the run's."""
        reward = self._named_in(metadata) or self._default
        if reward is None:
            raise InputError("There is no reward. Set --rm-type or --custom-rm-path, or rm_type in the metadata.")
        return reward

    async def close(self) -> None:
        await self._pool.close()
        for reward in self._built.values():
            if isinstance(reward, RemoteReward):
                await reward.close()

    def _named_in(self, fields: Mapping[str, Any]) -> Reward | None:
        for field, build in (("rm_type", self._builtin), ("custom_rm_path", self._custom)):
            name = fields.get(field)
            if name is None or name == "":  # Tables fill in the fields that a row lacks.
                continue
            if not isinstance(name, str):
                raise InputError(f"{field} must be a name, not {name!r}.")
            if (field, name) not in self._built:
                self._built[field, name] = build(name)
            return self._built[field, name]
        return None

    def _custom(self, path: str) -> Reward:
        return CustomReward(path, self._config, self._args, self._pool)

    def _builtin(self, rm_type: str) -> Reward:
        name = rm_type.removeprefix(_BOXED)
        boxed = name != rm_type
        if name == _REMOTE:
            return RemoteReward(self._config, boxed=boxed)
        if name not in RULES:
            valid = [(_BOXED if boxed else "") + known for known in (*RULES, _REMOTE)]
            raise InputError(f"Unknown rm_type '{rm_type}'. {suggest(rm_type, valid)}")
        return BuiltinReward(name, boxed=boxed, key=self._config.reward_key, pool=self._pool)
