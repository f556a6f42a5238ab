"""The roles that add a model's log-probs to samples: Reference, Teacher and ActorFwd."""

import asyncio
from collections.abc import Sequence
from typing import cast

import numpy as np

from relax_core.algorithms.objective import has_gradient
from relax_core.dealing import Deal
from relax_core.device import on_device
from relax_core.metrics import WEIGHT, Metrics
from relax_core.roles.role import RoleContext
from relax_core.roles.shares import ShareReader, trainers_share
from relax_core.sample import Floats, Group, Sample, sampled_values
from relax_core.sample_parts import Part
from relax_core.seams.bus import SampleField, read_step
from relax_core.seams.trainer import LogProbModel, RoutingRecorder, TopKModel
from relax_core.seams.weights import NamedTensors
from relax_core.token_sets import TopLogProbs

_BATCHES_A_STEP = 4


class LogProbRole:
    """It does a step in `process`. If its model is sharded, the driver calls `fetch`, `score` and `write` instead."""

    _name: str
    _reads: Sequence[SampleField] = ()
    _parts: Sequence[Part] = ("tokens", "media")
    _writes: Sequence[SampleField]

    def __init__(self, context: RoleContext, model: LogProbModel, temperature: float | None = None) -> None:
        self._context, self._config, self._bus, self._model = context, context.config, context.bus, model
        self._temperature = temperature or context.config.rollout_temperature
        self._groups: list[Group] = []

    async def process(self, step: int) -> Metrics:
        bus, scored = self._bus, []
        if limit := self._groups_at_a_time():
            while groups := await bus.get(step, self._name, self._reads, parts=self._parts, limit=limit):
                await self._score(step, _samples(groups))
                await bus.write_back(step, groups, *self._writes)
                scored += groups
        else:
            scored = await read_step(bus, step, self._name, self._reads, parts=self._parts)
            await self._score(step, _samples(scored))
            if self._context.rank == 0:  # With a trainer that takes no shares, every rank has every result.
                await bus.write_back(step, scored, *self._writes)
        return self._describe(_samples(scored))

    async def ranks(self) -> int | None:
        """How many shares a step is dealt into, if the model is split over the trainer's ranks."""
        share = trainers_share(self._context) if self._context.models.is_sharded(self._name) else None
        return share.count if share else None

    async def fetch(self, step: int, deals: Sequence[Deal]) -> None:
        reader = ShareReader(self._bus, trainers_share(self._context), self._reads, self._parts)
        self._groups = [group for hand in await reader.read(step, deals) for group in hand.groups]

    async def score(self, step: int) -> None:
        await self._score(step, _samples(self._groups))

    async def write(self, step: int) -> Metrics:
        groups, self._groups = self._groups, []
        if not ((share := trainers_share(self._context)) and share.reports):
            return {}
        await self._bus.write_back(step, groups, *self._writes)
        return self._describe(_samples(groups))

    async def _score(self, step: int, samples: list[Sample]) -> None:
        """Set the fields that the role writes. A sample with no gradient takes the engine's log-probs."""
        raise NotImplementedError

    def _describe(self, samples: list[Sample]) -> Metrics:
        return {}

    def _groups_at_a_time(self) -> int | None:
        """None for the whole step at once, which is best unless groups are still arriving or there are replicas."""
        config = self._config
        if not (config.fully_async and (layout := config.layout) and self._name in layout.roles):
            return None
        replicas = layout.roles[self._name].count
        if replicas == 1 and (config.is_offline or self._name == "actor_fwd"):
            return None
        # Rounding depends on what shares a batch, and a synchronous run must resume exactly.
        return -(-config.rollout_batch_size // (_BATCHES_A_STEP * replicas)) if config.max_staleness else 1


def _samples(groups: Sequence[Group]) -> list[Sample]:
    return [sample for group in groups for sample in group.samples]


def _set(field: SampleField, samples: Sequence[Sample], values: Sequence[object]) -> None:
    for sample, value in zip(samples, values, strict=True):
        setattr(sample, field, value)


class Reference(LogProbRole):
    """Log-probs under frozen weights, for KL terms."""

    _name, _writes = "reference", ("ref_log_probs",)

    def __init__(self, context: RoleContext, model: LogProbModel | None = None) -> None:
        model = context.models.frozen("reference") if model is None else model
        super().__init__(context, model, 1.0 if context.config.is_offline else None)

    async def _score(self, step: int, samples: list[Sample]) -> None:
        wanted = [sample for sample in samples if sample.trainable]
        _set("ref_log_probs", samples, [sample.rollout_log_probs for sample in samples])
        _set("ref_log_probs", wanted, await on_device(self._model.log_probs, wanted, self._temperature))


class UpdatedReference(Reference):
    """A Reference that takes the policy's weights at intervals. The Actor saves and loads it."""

    def __init__(self, context: RoleContext) -> None:
        self._reference = context.models.moving_reference()
        super().__init__(context, self._reference)

    async def _score(self, step: int, samples: list[Sample]) -> None:
        assert self._config.ref_update_interval
        if step > 1 and (step - 1) % self._config.ref_update_interval == 0:
            await on_device(self._reference.update)
        await super()._score(step, samples)


class Teacher(LogProbRole):
    """Log-probs to distil. They are at temperature 1, the only one at which a server scores given tokens."""

    _name = "teacher"
    _writes: Sequence[SampleField] = ("teacher_log_probs",)

    def __init__(self, context: RoleContext) -> None:
        super().__init__(context, context.models.frozen("teacher"), temperature=1.0)
        if context.config.opd_log_prob_top_k:
            self._writes = ("teacher_log_probs", "teacher_top_log_probs")

    async def _score(self, step: int, samples: list[Sample]) -> None:
        wanted = [sample for sample in samples if sample.trainable]
        if k := self._config.opd_log_prob_top_k:
            log_probs, tops = await on_device(cast(TopKModel, self._model).top_log_probs, wanted, self._temperature, k)
            _set("teacher_top_log_probs", samples, [TopLogProbs.empty(len(sample.tokens), k) for sample in samples])
            _set("teacher_top_log_probs", wanted, tops)
        else:
            log_probs = await on_device(self._model.log_probs, wanted, self._temperature)
        _set("teacher_log_probs", samples, [sample.rollout_log_probs for sample in samples])
        _set("teacher_log_probs", wanted, log_probs)

    def _describe(self, samples: list[Sample]) -> Metrics:
        if not (trainable := [sample for sample in samples if sample.trainable]):
            return {}
        estimates = kl_to_teacher(trainable)
        return {"train/teacher_kl": float(estimates.mean()), WEIGHT: len(estimates)}


def kl_to_teacher(samples: Sequence[Sample]) -> Floats:
    """For each sampled token, the estimate of KL(policy || teacher) that it gives (Agarwal et al., 2024)."""
    return sampled_values(samples, "rollout_log_probs") - sampled_values(samples, "teacher_log_probs")


class ActorFwd(LogProbRole):
    """The policy's log-probs before a step's first update, for the ratios of its later ones, and its experts."""

    _name, _reads, _parts = "actor_fwd", ("advantages",), ("tokens", "sampling", "media")
    _writes: Sequence[SampleField] = ("log_probs",)

    def __init__(self, context: RoleContext, replica: LogProbModel | None = None) -> None:
        super().__init__(context, context.models.trainer() if replica is None else replica)
        self._algorithm = context.config.algorithm
        if context.config.records_routing:
            self._writes = ("log_probs", "routed_experts")

    async def _score(self, step: int, samples: list[Sample]) -> None:
        learns = step > self._config.num_critic_only_steps
        wanted = [sample for sample in samples if learns and has_gradient(sample, self._algorithm, self._config)]
        if self._config.records_routing:
            model = cast(RoutingRecorder, self._model)
            log_probs, experts = await on_device(model.log_probs_and_experts, wanted, self._temperature)
            _set("routed_experts", samples, [np.empty((len(s.tokens), 0, 0), dtype=np.int8) for s in samples])
            _set("routed_experts", wanted, experts)
        else:
            log_probs = await on_device(self._model.log_probs, wanted, self._temperature)
        _set("log_probs", samples, [sample.sampler_log_probs for sample in samples])
        _set("log_probs", wanted, log_probs)


class ReplicaActorFwd(ActorFwd):
    """ActorFwd in a process of its own, on a copy of the policy that the weight sync keeps current."""

    def __init__(self, context: RoleContext) -> None:
        self._replica, self._version, self._changed = context.models.replica(), 0, asyncio.Condition()
        super().__init__(context, self._replica)
        context.models.subscribe(f"actor_fwd-{context.rank}" if context.rank else "actor_fwd", self)

    async def update_weights(self, version: int, tensors: NamedTensors) -> None:
        async with self._changed:
            self._version = -1  # If the stream breaks off, the weights are of no version.
            await on_device(self._replica.load_weights, tensors)
            self._version = version
            self._changed.notify_all()

    async def process(self, step: int) -> Metrics:
        async with self._changed:
            await self._changed.wait_for(lambda: self._version == step - 1)
            return await super().process(step)

    async def heartbeat(self) -> dict[str, int]:
        return {"version": self._version}
