"""The Rollout role: generate, score and select a step's groups, and evaluate."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace

from relax_core.collaborators import GroupFilter, PromptSource, Scorer
from relax_core.config import EvalConfig, RolloutConfig
from relax_core.errors import RewardError
from relax_core.ledger import Ledger
from relax_core.metrics import Metrics, describe, pass_rates, prefixed, share_without_variance
from relax_core.roles.group_sampler import GroupSampler
from relax_core.sample import Group, Prompt
from relax_core.seams.bus import SampleBus
from relax_core.seams.engine import Engine

logger = logging.getLogger(__name__)


@dataclass
class _Selection:
    """What became of the groups that one step looked at."""

    seen: list[Group] = field(default_factory=list)
    kept: int = 0
    filtered: Counter[str] = field(default_factory=Counter)
    failed: Counter[str] = field(default_factory=Counter)


class Rollout:
    """Holds no state between steps: the ledger comes in with each call and goes back out."""

    def __init__(
        self,
        config: RolloutConfig,
        eval_config: EvalConfig,
        *,
        engine: Engine,
        scorer: Scorer,
        bus: SampleBus,
        prompts: PromptSource | None,
        eval_sets: Mapping[str, Sequence[Prompt]],
        group_filter: GroupFilter | None = None,
    ) -> None:
        self._config = config
        self._eval_config = eval_config
        self._bus = bus
        self._prompts = prompts
        self._eval_sets = eval_sets
        self._filter = group_filter
        self._sampler = GroupSampler(
            engine=engine,
            scorer=scorer,
            sampling=config.sampling,
            group_size=config.n_samples_per_prompt,
            stream=f"train/{config.seed}",
        )

    async def produce(self, step: int, ledger: Ledger) -> tuple[Ledger, Metrics]:
        """Put the step's groups on the bus. The ledger that comes back holds once they have been trained."""
        config, ledger, selection = self._config, deepcopy(ledger), _Selection()
        for _ in range(config.max_sampling_rounds if self._filter else 1):
            await self._sample_round(step, ledger, selection)
            self._check_errors(selection.seen, f"step {step}")
            if selection.kept == config.rollout_batch_size:
                break
        await self._bus.seal(step)
        ledger.settle(selection.kept, selection.filtered, selection.failed)
        _show_errors(selection.seen, f"Step {step}")
        if selection.kept < config.rollout_batch_size:
            logger.warning("Step %d trains on %d of %d groups.", step, selection.kept, config.rollout_batch_size)
        metrics = describe(selection.seen) | {
            "groups_without_variance": share_without_variance(selection.seen),
            "groups_trained": selection.kept,
            "groups_filtered": selection.filtered.total(),
            "groups_failed": selection.failed.total(),
            "response_tokens": sum(sample.response_length for group in selection.seen for sample in group.samples),
        }
        return ledger, prefixed("rollout", metrics)

    async def evaluate(self) -> Metrics:
        config, metrics = self._eval_config, {}
        for name, prompts in self._eval_sets.items():
            sampler = replace(
                self._sampler,
                sampling=config.eval_sampling(self._config.sampling),
                group_size=config.n_samples_per_eval_prompt,
                stream=f"eval/{self._config.seed}/{name}",
            )
            async with sampler.launch(enumerate(prompts)) as tasks:
                groups = [await task for task in tasks]
            self._check_errors(groups, f"evaluation '{name}'")
            _show_errors(groups, f"Evaluation '{name}'")
            figures = describe(groups)
            if "reward" in figures:
                metrics[f"eval/{name}"] = figures.pop("reward")
            if config.n_samples_per_eval_prompt > 1:
                figures |= pass_rates(groups, config.eval_pass_reward)
            metrics |= prefixed(f"eval/{name}", figures)
        return metrics

    async def sleep(self) -> None:
        await self._sampler.engine.sleep()

    async def wake(self) -> None:
        await self._sampler.engine.wake()

    async def close(self) -> None:
        try:
            await self._sampler.engine.close()
        finally:
            await self._sampler.scorer.close()

    async def _sample_round(self, step: int, ledger: Ledger, selection: _Selection) -> None:
        assert self._prompts is not None
        config = self._config
        numbers = ledger.issue(config.over_sampling_batch_size or config.rollout_batch_size)
        async with self._sampler.launch((number, self._prompts.draw(number)) for number in numbers) as tasks:
            # In issue order, not as they finish: that would favour short responses and differ between runs.
            for position, task in enumerate(tasks):
                if selection.kept == config.rollout_batch_size:
                    ledger.put_back(numbers[position:])
                    break
                await self._select(step, await task, selection)

    async def _select(self, step: int, group: Group, selection: _Selection) -> None:
        selection.seen.append(group)
        scored = [sample for sample in group.samples if sample.trainable]
        if not scored:
            selection.failed[(group.samples[0].error or "no response").partition(":")[0]] += 1
        elif self._filter and (reason := self._filter(scored)):
            selection.filtered[reason] += 1
            return
        else:
            selection.kept += 1
        await self._bus.put(step, group)

    def _check_errors(self, groups: Sequence[Group], where: str) -> None:
        errors, total = _errors(groups), sum(len(group.samples) for group in groups)
        if len(errors) > self._config.max_reward_error_share * total:
            raise RewardError(
                f"{len(errors)} of {total} rewards failed in {where}, more than --max-reward-error-share "
                f"allows. The first: {errors[0]}"
            )


def _errors(groups: Sequence[Group]) -> list[str]:
    return [sample.error for group in groups for sample in group.samples if sample.error is not None]


def _show_errors(groups: Sequence[Group], where: str) -> None:
    if errors := _errors(groups):
        logger.warning("%s: %d rewards failed. The first: %s", where, len(errors), errors[0])
