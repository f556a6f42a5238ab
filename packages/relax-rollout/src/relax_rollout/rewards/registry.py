"""Decide which reward scores a row, and build each reward once."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from relax_core import InputError, Message, RunError, suggest
from relax_rollout.gym.generator import ENTRY_KEY, Entry
from relax_rollout.gym.reward import GymReward
from relax_rollout.rewards.config import RewardConfig
from relax_rollout.rewards.custom import CustomReward
from relax_rollout.rewards.pool import WorkerPool
from relax_rollout.rewards.reward import Ask, Reward
from relax_rollout.rewards.rules import RULES, BuiltinReward

_BOXED = "boxed_"
_REMOTE = "remote_rm"
_JUDGE = "genrm"
_RANK = "genrm_rank"
_GYM = "reasoning_gym"
_CHOICES = ("rm_type", "custom_rm_path", "reward_parts")


class Term(NamedTuple):
    """One term of a weighted sum of rewards. A reward that stands alone has no name."""

    reward: Reward
    name: str = ""
    weight: float = 1.0


async def _no_judge(_: list[Message]) -> str:
    raise RunError("no judge is running. Call Rewards.use_judge first")


class RewardRegistry:
    """A run's rewards, and the worker pool that they share."""

    def __init__(
        self, config: RewardConfig, args: object, function: Callable[..., Any] | None, *, gym_only: bool
    ) -> None:
        if len(given := [name for name in _CHOICES if getattr(config, name)]) > 1:
            first, second = (f"--{name.replace('_', '-')}" for name in given[:2])
            raise InputError(f"Both {first} and {second} are set. Choose one.")
        self.ask: Ask = _no_judge
        self.remote_judge = None
        if config.genrm_url:
            from relax_rollout.rewards.remote_judge import RemoteJudge

            self.remote_judge = RemoteJudge(config)
            self.ask = self.remote_judge.ask
        self._config = config
        self._args = args
        self.pool = WorkerPool(config.reward_workers, config.reward_timeout)
        self._built: dict[tuple[str, str], Reward] = {}
        self._default = self._from_config()
        if function is not None:
            self._default = [Term(self._custom(function))]
        # Beside other data, a rule that matches labels is meant for that data, and would misgrade a puzzle.
        is_rule = function is None and (config.rm_type or "").removeprefix(_BOXED) in RULES
        self._gym_grades_itself = not (given or function) or (is_rule and not gym_only)

    def choose(self, metadata: Mapping[str, Any]) -> list[Term]:
        """The row's own reward, or else the run's, which may be none."""
        reward = self._from_fields(metadata)
        if not reward and self._gym_grades_itself and isinstance(metadata.get(ENTRY_KEY), Entry):
            reward = self._from_fields({"rm_type": _GYM})
        return [Term(reward)] if reward else self._default

    async def close(self) -> None:
        await self.pool.close()
        for reward in self.rewards:
            await reward.close()
        if self.remote_judge:
            await self.remote_judge.close()

    @property
    def rewards(self) -> list[Reward]:
        return list(dict.fromkeys([*self._built.values(), *(term.reward for term in self._default)]))

    def _from_config(self) -> list[Term]:
        config, terms = self._config, []
        for part in config.reward_parts:
            try:
                reward = self._from_fields(dict(part))
            except InputError as error:
                raise InputError(f"reward_parts, '{part.name}': {error}") from error
            assert reward is not None
            terms.append(Term(reward, part.name, part.weight))
        if terms:
            return terms
        reward = self._from_fields(dict(config)) or self._from_fields({"rm_type": _JUDGE * config.has_judge})
        return [Term(reward)] if reward else []

    def _from_fields(self, fields: Mapping[str, Any]) -> Reward | None:
        for field in ("rm_type", "custom_rm_path"):
            name = fields.get(field)
            if name is None or name == "":  # Tables fill in the fields that a row lacks.
                continue
            if not isinstance(name, str):
                raise InputError(f"{field} must be a name, not {name!r}.")
            if (field, name) not in self._built:
                self._built[field, name] = self._builtin(name) if field == "rm_type" else self._custom(name)
            return self._built[field, name]
        return None

    def _custom(self, source: str | Callable[..., Any]) -> Reward:
        return CustomReward(source, self._config, self._args, self.pool)

    def _builtin(self, rm_type: str) -> Reward:
        name = rm_type.removeprefix(_BOXED)
        boxed = name != rm_type
        # These are imported on use, since they bring aiohttp and Jinja.
        if name == _REMOTE:
            from relax_rollout.rewards.remote import RemoteReward

            return RemoteReward(self._config, boxed=boxed)
        if name == _JUDGE:
            from relax_rollout.rewards.judge import JudgeReward

            return JudgeReward(self._config, lambda messages: self.ask(messages), boxed=boxed)
        if rm_type == _RANK:
            from relax_rollout.rewards.ranking import RankingReward

            return RankingReward(self._config, lambda messages: self.ask(messages), getattr(self._args, "seed", 0))
        stops = getattr(self._args, "rollout_stop", ())
        if name == _GYM:
            return GymReward(boxed=boxed, key=self._config.reward_key, pool=self.pool, stops=stops)
        if name not in RULES:
            valid = [_RANK, *((_BOXED if boxed else "") + known for known in (*RULES, _GYM, _REMOTE, _JUDGE))]
            raise InputError(f"Unknown rm_type '{rm_type}'. {suggest(rm_type, valid)}")
        return BuiltinReward(name, boxed=boxed, key=self._config.reward_key, pool=self.pool, stops=stops)
