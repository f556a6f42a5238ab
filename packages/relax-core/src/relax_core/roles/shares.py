"""How a rank of the trainer reads its share of a step."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import cast

from relax_core.dealing import Deal, Hand, hand_of
from relax_core.roles.role import RoleContext
from relax_core.sample_parts import Part
from relax_core.seams.bus import SampleBus, SampleField
from relax_core.seams.trainer import Share, StreamingTrainer


def trainers_share(context: RoleContext) -> Share | None:
    """None if the trainer takes all the samples on every rank."""
    return cast(StreamingTrainer, context.models.trainer()).share if context.config.trainer_streams else None


@dataclass(frozen=True)
class ShareReader:
    bus: SampleBus
    share: Share | None
    fields: Collection[SampleField]
    parts: Collection[Part]

    async def read(self, step: int, deals: Sequence[Deal]) -> list[Hand]:
        """All deals are read in one request."""
        mine = [deal[self.share.index if self.share else 0] for deal in deals]
        rows = [item.row for items in mine for item in items]
        groups = iter(await self.bus.read(step, rows, self.fields, parts=self.parts))
        return [hand_of(items, [next(groups) for _ in items]) for items in mine]
