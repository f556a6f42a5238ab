"""The Actor role of an offline run: train on the data's responses, and measure the loss on held-out ones."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from relax_core.dealing import Deal, Hand
from relax_core.device import on_device
from relax_core.metrics import Metrics
from relax_core.offline.losses import held_out_sums
from relax_core.roles.actor import Actor, SavedActor
from relax_core.roles.role import RoleContext
from relax_core.roles.shares import ShareReader
from relax_core.sample_parts import WHOLE
from relax_core.seams.trainer import LogProbModel
from relax_core.seams.weights import NamedTensors

if TYPE_CHECKING:
    from relax_core.job_config import JobConfig


class OfflineActor(Actor):
    async def score_held_out(self) -> Metrics:
        """This rank's sums over what it has fetched, unless another rank reports them."""
        sums = await _score_held_out(self._hands.pop(), self._trainer, self._config)
        return {} if self._share and not self._share.reports else sums


class SavedOfflineActor(SavedActor):
    """For a job that only evaluates. It takes a checkpoint's weights as an engine does."""

    def __init__(self, context: RoleContext) -> None:
        super().__init__(context)
        self._config, self._policy = context.config, context.models.replica()
        self._reader = ShareReader(context.bus, None, context.config.actor_fields, WHOLE)
        context.models.subscribe("actor", self)

    async def update_weights(self, version: int, tensors: NamedTensors) -> None:
        await on_device(self._policy.load_weights, tensors)

    async def fetch(self, step: int, deals: Sequence[Deal], begins: bool) -> None:
        self._hands = await self._reader.read(step, deals)

    async def score_held_out(self) -> Metrics:
        return await _score_held_out(self._hands.pop(), self._policy, self._config)


async def _score_held_out(hand: Hand, policy: LogProbModel, config: "JobConfig") -> Metrics:
    log_probs = await on_device(policy.log_probs, hand.own, 1.0)
    return held_out_sums(hand.own, log_probs, config) if hand.own else {}
