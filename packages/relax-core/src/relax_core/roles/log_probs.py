"""The roles that add a model's log-probs to samples: Reference, Teacher and ActorFwd."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np

from relax_core.algorithms.objective import has_gradient
from relax_core.device import on_device
from relax_core.metrics import Metrics
from relax_core.roles.role import RoleContext
from relax_core.sample import Experts, Floats, Group, Sample, sampled_values
from relax_core.seams.bus import FieldValue, SampleField, read_step
from relax_core.seams.trainer import LogProbModel, RoutingRecorder, TopKModel
from relax_core.seams.weights import NamedTensors
from relax_core.token_sets import TopLogProbs


class _LogProbRole:
    def __init__(self, context: RoleContext, model: LogProbModel, temperature: float | None = None) -> None:
        self._config, self._bus, self._model = context.config, context.bus, model
        self._temperature = temperature or context.config.rollout_temperature

    async def _add(self, field: SampleField, step: int, groups: list[Group], wanted: Callable[[Sample], bool]) -> None:
        samples = [sample for group in groups for sample in group.samples if wanted(sample)]
        log_probs = await on_device(self._model.log_probs, samples, self._temperature)
        found = dict(zip(samples, log_probs, strict=True))
        await self._write(field, step, groups, _stand_ins(field, groups) | found)

    async def _write(
        self, field: SampleField, step: int, groups: list[Group], found: Mapping[Sample, FieldValue]
    ) -> None:
        for group in groups:
            values = [found[sample] for sample in group.samples]
            for sample, own in zip(group.samples, values, strict=True):
                setattr(sample, field, own)
            await self._bus.write(step, group.id, field, values)


def _stand_ins(field: SampleField, groups: list[Group]) -> dict[Sample, Floats]:
    """The samples that a role leaves out have no gradient, so the engine's log-probs can stand in for theirs."""
    samples = [sample for group in groups for sample in group.samples]
    return {s: s.sampler_log_probs if field == "log_probs" else s.rollout_log_probs for s in samples}


class Reference(_LogProbRole):
    """Log-probs under frozen weights, for KL terms."""

    def __init__(self, context: RoleContext, model: LogProbModel | None = None) -> None:
        model = context.models.frozen("reference") if model is None else model
        super().__init__(context, model, 1.0 if context.config.is_offline else None)

    async def process(self, step: int) -> Metrics:
        groups = await read_step(self._bus, step, "reference")
        await self._add("ref_log_probs", step, groups, lambda sample: sample.trainable)
        return {}


class UpdatedReference(Reference):
    """A Reference that takes the policy's weights at intervals. The Actor saves and loads it."""

    def __init__(self, context: RoleContext) -> None:
        self._reference = context.models.moving_reference()
        super().__init__(context, self._reference)

    async def process(self, step: int) -> Metrics:
        assert self._config.ref_update_interval
        if step > 1 and (step - 1) % self._config.ref_update_interval == 0:
            await on_device(self._reference.update)
        return await super().process(step)


class Teacher(_LogProbRole):
    """Log-probs to distil. They are at temperature 1, the only one at which a server scores given tokens."""

    def __init__(self, context: RoleContext) -> None:
        super().__init__(context, context.models.frozen("teacher"), temperature=1.0)

    async def process(self, step: int) -> Metrics:
        groups = await read_step(self._bus, step, "teacher")
        add = self._add_with_top_k if self._config.opd_log_prob_top_k else self._add
        await add("teacher_log_probs", step, groups, lambda sample: sample.trainable)
        samples = [sample for group in groups for sample in group.samples if sample.trainable]
        return {"train/teacher_kl": float(kl_to_teacher(samples).mean())} if samples else {}

    async def _add_with_top_k(
        self, field: SampleField, step: int, groups: list[Group], wanted: Callable[[Sample], bool]
    ) -> None:
        stand_ins, k = _stand_ins(field, groups), self._config.opd_log_prob_top_k
        samples, model = list(filter(wanted, stand_ins)), cast(TopKModel, self._model)
        log_probs, tops = await on_device(model.top_log_probs, samples, self._temperature, k)
        await self._write(field, step, groups, stand_ins | dict(zip(samples, log_probs, strict=True)))
        empty = {sample: TopLogProbs.empty(len(sample.tokens), k) for sample in stand_ins}
        await self._write("teacher_top_log_probs", step, groups, empty | dict(zip(samples, tops, strict=True)))


def kl_to_teacher(samples: Sequence[Sample]) -> Floats:
    """For each sampled token, the estimate of KL(policy || teacher) that it gives (Agarwal et al., 2024)."""
    return sampled_values(samples, "rollout_log_probs") - sampled_values(samples, "teacher_log_probs")


class ActorFwd(_LogProbRole):
    """The policy's log-probs before a step's first update, for the ratios of its later ones, and its experts."""

    def __init__(self, context: RoleContext, replica: LogProbModel | None = None) -> None:
        super().__init__(context, context.models.trainer() if replica is None else replica)
        self._algorithm = context.config.algorithm

    async def process(self, step: int) -> Metrics:
        groups = await read_step(self._bus, step, "actor_fwd", ["advantages"])
        learns = step > self._config.num_critic_only_steps
        add = self._add_with_experts if self._config.records_routing else self._add
        await add("log_probs", step, groups, lambda s: learns and has_gradient(s, self._algorithm, self._config))
        return {}

    async def _add_with_experts(
        self, field: SampleField, step: int, groups: list[Group], wanted: Callable[[Sample], bool]
    ) -> None:
        stand_ins = _stand_ins(field, groups)
        samples, model = list(filter(wanted, stand_ins)), cast(RoutingRecorder, self._model)
        log_probs, experts = await on_device(model.log_probs_and_experts, samples, self._temperature)
        await self._write(field, step, groups, stand_ins | dict(zip(samples, log_probs, strict=True)))
        empty: dict[Sample, Experts] = {s: np.empty((len(s.tokens), 0, 0), dtype=np.int8) for s in stand_ins}
        await self._write("routed_experts", step, groups, empty | dict(zip(samples, experts, strict=True)))


class ReplicaActorFwd(ActorFwd):
    """ActorFwd in a process of its own, on a copy of the policy that the weight sync keeps current."""

    def __init__(self, context: RoleContext) -> None:
        self._replica, self._version, self._changed = context.models.replica(), 0, asyncio.Condition()
        super().__init__(context, self._replica)
        context.models.subscribe("actor_fwd", self)

    async def update_weights(self, version: int, tensors: NamedTensors) -> None:
        async with self._changed:
            await on_device(self._replica.load_weights, tensors)
            self._version = version
            self._changed.notify_all()

    async def process(self, step: int) -> Metrics:
        async with self._changed:
            await self._changed.wait_for(lambda: self._version == step - 1)
            return await super().process(step)

    async def heartbeat(self) -> dict[str, int]:
        return {"version": self._version}
