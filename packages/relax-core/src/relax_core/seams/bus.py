"""How samples pass between roles."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, Protocol

from relax_core.sample import Experts, Floats, Group
from relax_core.sample_parts import WHOLE, Part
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
    """One partition a step, one row a group. Roles add fields to rows, and read only the parts that they name."""

    async def put(self, step: int, *groups: Group) -> None:
        """Raises ValueError if the step is sealed or already holds a group of one of these ids."""

    async def seal(self, step: int) -> None:
        """Promise that the step gets no more groups. Every `put` must have returned."""

    async def write(self, step: int, group_id: int, field: SampleField, values: Sequence[FieldValue]) -> None:
        """Add a field to a group, one array a sample and as long as its tokens. Otherwise raises ValueError."""

    async def write_back(self, step: int, groups: Sequence[Group], *fields: SampleField) -> None:
        """As `write`, for groups that were read from the bus and whose samples now have these fields."""

    async def get(
        self,
        step: int,
        reader: str,
        fields: Collection[SampleField] = (),
        *,
        parts: Collection[Part] = WHOLE,
        after: Collection[SampleField] = (),
        limit: int | None = None,
    ) -> list[Group]:
        """Wait for groups that have `fields` and that `reader` has not seen. Empty once it has seen a sealed step.

        They must also have the fields in `after`, which are not read. Readers of one name share out the groups.
        """

    async def read(
        self, step: int, rows: Sequence[Any], fields: Collection[SampleField] = (), *, parts: Collection[Part] = WHOLE
    ) -> list[Group]:
        """The groups at these `Group.row`s, from a `get` in any process that waited for `fields`."""

    async def count(self, step: int) -> int:
        """How many groups the step holds."""

    async def clear(self, step: int) -> None:
        """Forget the step's groups, seal and cursors. A waiting reader waits on, for groups put afterwards."""


async def read_step(
    bus: SampleBus, step: int, reader: str, fields: Collection[SampleField] = (), *, parts: Collection[Part] = WHOLE
) -> list[Group]:
    """All of a step's groups, in the order of their ids."""
    groups: list[Group] = []
    while ready := await bus.get(step, reader, fields, parts=parts):
        groups += ready
    return sorted(groups, key=lambda group: group.id)


def check_aligned(group: Group, field: SampleField, values: Sequence[FieldValue]) -> None:
    if [len(value) for value in values] != [len(sample.loss_mask) for sample in group.samples]:
        raise ValueError(f"{field} of group {group.id} needs one array a sample, as long as its tokens")
