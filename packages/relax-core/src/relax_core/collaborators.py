"""What the Rollout role needs besides an engine. `relax-rollout` supplies them all."""

from collections.abc import Awaitable, Sequence
from typing import Protocol

from relax_core.episode import Episode, Limits
from relax_core.sample import Prompt, Sample


class PromptSource(Protocol):
    def draw(self, index: int) -> Prompt:
        """Prompt number `index` of an endless stream. The same index always gives the same prompt."""
        ...


class Scorer(Protocol):
    async def score(self, group: Sequence[Awaitable[Sample]]) -> list[Sample]:
        """Await one group's samples, which may still be generating, and return them in order with `reward` set.

        A reward that fails sets `error`, and leaves `reward` as None or as the user's penalty. Only the loss
        of a service, such as the judge, raises. A sample that an agent has scored keeps its reward.
        """
        ...

    async def close(self) -> None: ...


class GroupFilter(Protocol):
    def __call__(self, samples: Sequence[Sample]) -> str | None:
        """The reason to drop a group, given its scored samples, or None to keep it."""
        ...


class Agent(Protocol):
    @property
    def limits(self) -> Limits: ...

    async def play(self, episode: Episode) -> None:
        """Take the episode's turns. Many episodes are played at once, and any may be cancelled."""
        ...

    async def close(self) -> None: ...
