"""The Rollout role: issue a step's prompts to the Producers, account for their groups, and evaluate."""

import asyncio
import logging
from collections.abc import Sequence
from copy import deepcopy
from functools import partial

from relax_core.curriculum.curriculum import Curriculum, Skips, describe_sampling, sampler_class
from relax_core.curriculum.memory import CommittedMemory
from relax_core.errors import InputError, RewardError
from relax_core.ledger import Ledger, Settlement
from relax_core.metrics import (
    MOSTLY_NO_ANSWER,
    Metrics,
    describe,
    last_branches,
    no_answer_warning,
    pass_rates,
    prefixed,
    reward_by_source,
    share_without_variance,
)
from relax_core.proxy import client
from relax_core.roles.producer import Producer
from relax_core.roles.role import RoleContext
from relax_core.roles.sampling_round import SamplingRound
from relax_core.sample import Group, Sample
from relax_core.service import cancel_all, together

logger = logging.getLogger(__name__)

_STUCK_SHARE = 0.9


class Rollout:
    """Holds nothing that a restart would lose: the Controller commits the ledger and the sampler's memory."""

    def __init__(self, context: RoleContext) -> None:
        config, task = context.config, context.task()
        if task.agent and config.partial_rollout:
            raise InputError("partial_rollout cannot pause an agent's episode. Use --fully-async instead.")
        self._config, self._task, self._bus = config, task, context.bus
        self._what_fails = "episodes or their rewards" if task.agent else "rewards"
        self._issuer = Ledger()
        self._warned_of_no_answer: set[str] = set()
        self._interrupted: set[int] = set()
        """The numbers whose groups a Producer can go on with."""
        self._producing: dict[asyncio.Task[tuple[Settlement, Metrics]], int] = {}
        """The steps that are under way, by their tasks."""
        sampler = sampler_class(config)
        self._curriculum = Curriculum(sampler, config, task.prompts) if sampler and task.prompts is not None else None
        self._own = Producer(context, task)
        others = (f"rollout-{index}" for index in range(1, config.rollout_processes))
        self._producers = [self._own, *(client(Producer, partial(context.runtime.call, name)) for name in others)]

    async def begin(self, ledger: Ledger) -> str | None:
        """Issue prompts from where the committed ledger stands, once any step that was given up has ended.

        Returns the revision of the prompt sampler's memory, if there is a sampler.
        """
        await cancel_all(self._producing)
        if (ledger.issued, ledger.waiting) != (self._issuer.issued, self._issuer.waiting):
            self._interrupted.clear()  # Those tokens may come from weights that a restore has undone.
        self._issuer = deepcopy(ledger)
        return self._curriculum.revision if self._curriculum else None

    async def recall(self, memory: CommittedMemory) -> None:
        assert self._curriculum is not None
        self._curriculum.recall(memory)

    async def produce(self, step: int) -> tuple[Settlement, Metrics]:
        """Put the step's groups on the bus. Several steps may be under way at once."""
        self._producing[task := asyncio.create_task(self._produce(step))] = step
        task.add_done_callback(self._producing.pop)
        return await task

    async def _produce(self, step: int) -> tuple[Settlement, Metrics]:
        config, settlement, skips = self._config, Settlement(), Skips()
        seen: list[Group] = []
        for _ in range(config.max_sampling_rounds if self._task.group_filter else 1):
            seen += await self._sample_round(step, settlement, skips)
            self._check_errors(seen, f"step {step}")
            if settlement.trained == config.rollout_batch_size:
                break
        await self._bus.seal(step)
        self._show_errors(seen, f"Step {step}")
        if settlement.trained < config.rollout_batch_size:
            logger.warning("Step %d trains on %d of %d groups.", step, settlement.trained, config.rollout_batch_size)
        metrics = describe(seen) | {
            "groups_without_variance": share_without_variance(seen),
            "groups_trained": settlement.trained,
            "groups_filtered": settlement.filtered.total() - skips.reasons.total(),
            "groups_failed": settlement.failed.total(),
            "response_tokens": sum(sample.response_length for group in seen for sample in group.samples),
        }
        metrics |= reward_by_source(seen, is_mixture=config.mixes_sources)
        self._show_no_answer(seen, metrics, "Training")
        metrics = prefixed("rollout", metrics)
        if self._curriculum:
            # The sampler learns in the order in which steps are committed, so that each update builds on the last.
            if earlier := [task for task, other in self._producing.items() if other < step]:
                await asyncio.wait(earlier)
            settlement.learned = self._curriculum.observe(step, seen)
            metrics |= describe_sampling(skips, seen)
        return settlement, metrics

    async def evaluate(self, version: int = 0) -> Metrics:
        return (await self.evaluate_with_samples(version))[0]

    async def evaluate_with_samples(self, version: int = 0) -> tuple[Metrics, dict[str, list[Sample]]]:
        """The metrics, and each set's samples without their media."""
        config, metrics, samples = self._config, {}, {}
        for name in self._task.eval_sets:
            shares = await together(producer.answer(name, version) for producer in self._producers)
            groups = sorted((scored.group for share in shares for scored in share), key=lambda group: group.id)
            self._check_errors(groups, f"evaluation '{name}'")
            self._show_errors(groups, f"Evaluation '{name}'")
            found = describe(groups) | reward_by_source(groups)
            samples[name] = [sample for group in groups for sample in group.samples]
            self._show_no_answer(groups, found, f"Evaluation '{name}'")
            if "reward" in found:
                metrics[f"eval/{name}"] = found.pop("reward")
            if config.n_samples_per_eval_prompt > 1:
                found |= pass_rates(groups, config.eval_pass_reward)
            metrics |= prefixed(f"eval/{name}", found)
        return metrics, samples

    async def sleep(self) -> None:
        await self._own.sleep()

    async def wake(self) -> None:
        await self._own.wake()

    async def close(self) -> None:
        await self._own.close()

    async def _sample_round(self, step: int, settlement: Settlement, skips: Skips) -> list[Group]:
        config = self._config
        count = config.over_sampling_batch_size or config.rollout_batch_size
        if self._curriculum:
            numbers = await self._curriculum.issue(count, step, self._issuer, settlement, skips, self._interrupted)
        else:
            numbers = self._issuer.issue(count)
        settlement.issued = max(settlement.issued, max(numbers) + 1)
        carried = self._interrupted.intersection(numbers)
        self._interrupted -= carried
        in_order = not config.max_staleness or config.bus_sampler == "sequential"
        sampling = SamplingRound(step, config, self._producers, settlement, in_order)
        left = await sampling.run(numbers, carried)
        if config.partial_rollout:
            self._interrupted.update(left)
        self._issuer.put_back(left)
        return sampling.seen

    def _check_errors(self, groups: Sequence[Group], where: str) -> None:
        errors, total = _errors(groups), len(last_branches(groups))
        if len(errors) > self._config.max_reward_error_share * total:
            raise RewardError(
                f"{len(errors)} of {total} {self._what_fails} failed in {where}, more than --max-reward-error-share "
                f"allows. The first: {errors[0]}"
            )

    def _show_errors(self, groups: Sequence[Group], where: str) -> None:
        if errors := _errors(groups):
            logger.warning("%s: %d %s failed. The first: %s", where, len(errors), self._what_fails, errors[0])
        if faults := [sample.fault for sample in last_branches(groups) if sample.fault]:
            logger.info("%s: %d samples were at fault, and are scored. The first: %s", where, len(faults), faults[0])

    def _show_no_answer(self, groups: Sequence[Group], metrics: Metrics, where: str) -> None:
        """Warn once for each data set, and at once, so that a run with the wrong grader can be stopped early."""
        share = metrics.get("no_answer", 0.0)
        if share >= MOSTLY_NO_ANSWER and where not in self._warned_of_no_answer:
            self._warned_of_no_answer.add(where)
            example = next(s for s in last_branches(groups) if s.answer_format and s.answer is None)
            logger.warning("%s: %s", where, no_answer_warning(share, str(example.answer_format), example.response))


def _errors(groups: Sequence[Group]) -> list[str]:
    """Timeouts are among them, though they have scores, if nearly all of a source's samples had one."""
    samples = last_branches(groups)
    errors = [sample.error for sample in samples if sample.error is not None]
    for source in dict.fromkeys(sample.source for sample in samples if sample.reward_timed_out):
        scored = [sample for sample in samples if sample.source == source and sample.error is None]
        late = [sample.fault for sample in scored if sample.reward_timed_out]
        if len(late) > 1 and len(late) >= _STUCK_SHARE * len(scored):
            errors += [f"{fault}, as for nearly every sample, so the reward seems stuck" for fault in late]
    return errors
