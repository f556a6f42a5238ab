"""The Actor role of an offline run: train on the data's responses, and measure the loss on held-out ones."""

from relax_core.device import on_device
from relax_core.metrics import Metrics, prefixed
from relax_core.offline.losses import held_out_sums, offline_loss
from relax_core.offline.rollout import HELD_OUT_STEP
from relax_core.roles.actor import Actor, SavedActor, mean_metrics
from relax_core.roles.role import RoleContext
from relax_core.seams.bus import read_step
from relax_core.seams.trainer import LogProbModel
from relax_core.seams.weights import NamedTensors


class OfflineActor(Actor):
    def __init__(self, context: RoleContext) -> None:
        super().__init__(context)
        self._context = context

    async def process(self, step: int) -> Metrics:
        config, updates = self._config, []
        groups = await read_step(self._bus, step, "actor", config.loss_fields)
        size = config.global_batch_size or len(groups)
        for start in range(0, len(groups), size):
            samples = [sample for group in groups[start : start + size] for sample in group.samples]
            updates.append(await on_device(self._trainer.step, samples, offline_loss(samples, config)))
        return prefixed("train", mean_metrics(updates) | {"updates": len(updates)})

    async def score_held_out(self) -> Metrics:
        return await _score_held_out(self._context, self._trainer)


class SavedOfflineActor(SavedActor):
    """For a job that only evaluates. It takes a checkpoint's weights as an engine does."""

    def __init__(self, context: RoleContext) -> None:
        super().__init__(context)
        self._context, self._policy = context, context.models.replica()
        context.models.subscribe("actor", self)

    async def update_weights(self, version: int, tensors: NamedTensors) -> None:
        await on_device(self._policy.load_weights, tensors)

    async def score_held_out(self) -> Metrics:
        return await _score_held_out(self._context, self._policy)


async def _score_held_out(context: RoleContext, policy: LogProbModel) -> Metrics:
    groups = await read_step(context.bus, HELD_OUT_STEP, "actor", context.config.loss_fields)
    samples = [sample for group in groups for sample in group.samples]
    return held_out_sums(samples, await on_device(policy.log_probs, samples, 1.0), context.config)
