"""A step as a cluster trains it, through the real Feed and Actor. Each rank plays the driver's part for itself."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from relax_backends import BackendConfig
from relax_core import Group, Prompt, Sample, SamplingMask, Status, TopLogProbs
from relax_core.arrivals import Arrivals
from relax_core.embedded.bus import MemoryBus
from relax_core.feed import Feed
from relax_core.lockstep import Lockstep
from relax_core.roles.actor import Actor
from relax_core.service import cancel_all
from relax_rollout import TaskConfig

GROUPS = 12


class StreamingConfig(TaskConfig, BackendConfig):
    @property
    def trainer_streams(self):
        return True


class WatchedArrivals(Arrivals):
    is_awaited = False

    async def more(self):
        self.is_awaited = True
        try:
            return await super().more()
        finally:
            self.is_awaited = False


def config_of(**settings):
    usual = {
        "hf_checkpoint": "policy",
        "prompt_data": "rows.jsonl",
        "rollout_batch_size": GROUPS,
        "n_samples_per_prompt": 3,
    }
    return StreamingConfig(**usual | {"rollout_temperature": 0.8} | settings)


def uneven_groups(config, vocabulary=90):
    """Among them are groups with no gradient, a failed sample, truncated ones and a trajectory of two branches."""
    random, groups = np.random.default_rng(0), []
    for number in range(GROUPS):
        prompt, samples = Prompt(tokens=random.integers(2, vocabulary, 3).tolist()), []
        for trajectory in [0, 1] if config.is_offline else [0, 1, 2, 2][: 3 + (number == 5)]:
            sample = Sample.from_prompt(prompt, group_id=number, trajectory_id=trajectory)
            length = int(random.integers(1, 30 if number % 5 == 0 else 6))
            tokens, mask = random.integers(2, vocabulary, length), None
            if config.keep_sampling_mask:
                mask = SamplingMask.of([[0, 1, token] for token in tokens], [-0.1] * length)
            sample.append_sampled(tokens, random.normal(-4.5, 0.3, length), [0] * length, sampling_mask=mask)
            sample.reward = None if (number, trajectory) == (4, 1) and not config.is_offline else 1.0
            sample.status = Status.TRUNCATED if random.random() < 0.2 else Status.COMPLETED
            sample.pair_id = number if config.loss_type == "dpo" else None
            for field in ("advantages", "ref_log_probs", "teacher_log_probs", "values", "returns"):
                mean = -4.5 if field.endswith("log_probs") else 0
                values = random.normal(mean, 0.5, len(sample.tokens)) * sample.loss_mask
                setattr(sample, field, values.astype(np.float32))
            sample.advantages *= number not in (3, 4, 5, 10)
            top = np.tile(np.int32([5, 6]), (length, 1)), np.full((length, 2), -1.5, np.float32)
            sample.teacher_top_log_probs = TopLogProbs(sample.loss_mask.copy(), *top)
            samples.append(sample)
        groups.append(Group(number, samples, order=number))
    return groups


def streamed_step(trainer, config, groups, *, given_up_after=0):
    """The step's metrics, and how many rounds were accumulated before its last group was on the bus.

    An earlier attempt gets `given_up_after` groups, with other advantages.
    """

    async def attempt(arriving, *, finishes):
        await bus.clear(1)
        arrivals = WatchedArrivals(1, config, bus, summaries=True)
        feed = Feed(1, config, bus, actor, Lockstep(), trainer.share.count, arrivals)
        streaming = asyncio.create_task(asyncio.sleep(0) if config.is_offline else feed.stream())
        for group in arriving:
            early = len(rounds)
            await bus.put(1, bare(group))
            await bus.write_back(1, [group], *config.loss_fields)
            while not (streaming.done() or (arrivals.is_awaited and group.id in [seen.id for seen in feed.groups])):
                await asyncio.sleep(0.001)
        if not finishes:
            return await cancel_all([streaming, arrivals.task])
        await bus.seal(1)
        await streaming
        await feed.fetch_the_rest()
        return await feed.train(), early

    async def main():
        if given_up_after:
            await attempt(list(map(reversed_advantages, groups[:given_up_after])), finishes=False)
            assert rounds
            rounds.clear()
        return await attempt(groups, finishes=True)

    class CountingActor(Actor):
        async def accumulate(self, step):
            rounds.append(step)
            await super().accumulate(step)

    bus, rounds = MemoryBus(), []
    models = SimpleNamespace(trainer=lambda: trainer, sleep=lambda: None)
    actor = CountingActor(SimpleNamespace(config=config, bus=bus, models=models))
    metrics, early = asyncio.run(main())
    return {name.removeprefix("train/"): value for name, value in metrics.items() if "perf/" not in name}, early


def bare(group):
    """As the Rollout puts it, so that a field which no one reads is missed."""
    fields = ("advantages", "ref_log_probs", "teacher_log_probs", "teacher_top_log_probs", "values", "returns")
    return replace(group, samples=[replace(sample, **dict.fromkeys(fields)) for sample in group.samples])


def reversed_advantages(group):
    return replace(group, samples=[replace(sample, advantages=-sample.advantages) for sample in group.samples])


def whole_step(trainer, config, groups):
    """The same step through `Trainer.step`, with none of the above."""
    from relax_core.algorithms.objective import StepLoss
    from relax_core.offline.losses import offline_loss

    samples = [sample for group in groups for sample in group.samples if sample.trainable]
    if config.is_offline:
        return trainer.step(samples, offline_loss(samples, config))
    loss = StepLoss(samples, config, config.rollout_temperature)
    return trainer.step(loss.forwarded, loss)
