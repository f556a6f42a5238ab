"""How samples pass between roles."""

from collections.abc import Collection, Sequence
from typing import Literal, Protocol

from relax_core.sample import Experts, Floats, Group
from relax_core.token_sets import TopLogProbs

SampleField = Literal[
    "advantages",
    "log_probs",
    "ref_log_probs",
    "teacher_log_probs",
    "teacher_top_log_probs",
    "values",
    "returns",
    "routed_experts",
]
FieldValue = Floats | Experts | TopLogProbs


class SampleBus(Protocol):
    """One partition a step, one row a group. Roles add fields to rows, and each reader has its own cursor."""

    async def put(self, step: int, group: Group) -> None:
        """Raises ValueError if the step is sealed or already holds a group of that id."""

    async def seal(self, step: int) -> None:
        """Promise that the step gets no more groups."""

    async def write(self, step: int, group_id: int, field: SampleField, values: Sequence[FieldValue]) -> None:
        """Add a field to a group, one array a sample and as long as its tokens. Otherwise raises ValueError."""

    async def get(self, step: int, reader: str, fields: Collection[SampleField] = ()) -> list[Group]:
        """Wait for groups that have `fields` and that `reader` has not seen. Empty once it has seen a sealed step."""

    async def count(self, step: int) -> int:
        """How many groups the step holds."""

    async def clear(self, step: int) -> None:
        """Forget the step's groups, seal and cursors. A waiting reader waits on, for groups put afterwards."""


async def read_step(bus: SampleBus, step: int, reader: str, fields: Collection[SampleField] = ()) -> list[Group]:
    """All of a step's groups, in the order of their ids."""
    groups: list[Group] = []
    while ready := await bus.get(step, reader, fields):
        groups += ready
    return sorted(groups, key=lambda group: group.id)
