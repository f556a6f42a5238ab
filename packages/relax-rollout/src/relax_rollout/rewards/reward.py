"""What the scorer needs of every kind of reward."""

from collections.abc import Awaitable, Callable, Collection, Sequence

from relax_core import Message, Prompt, Sample
from relax_rollout.rewards.outcome import Failure, Outcome

Ask = Callable[[list[Message]], Awaitable[str]]
"""Sends chat messages to the judge, and returns its reply."""


class Reward:
    grouped = False
    """Whether a call takes a whole group. Otherwise it takes one sample."""
    independent = True
    """Whether a sample's score is the same whichever others share its call."""
    uses_judge = False
    ranks = False
    """Whether its scores only order a group, so that their mean says nothing."""
    settings: Collection[str] = ()
    """Which it reads of the settings that only some rewards do, such as `rm_url`."""

    async def __call__(self, samples: Sequence[Sample]) -> list[Outcome] | Failure:
        """An outcome for each sample, or one failure for them all."""
        raise NotImplementedError

    def check(self, prompt: Prompt) -> None:
        """Raise InputError for a row on which no response could be scored."""

    def self_test(self) -> None:
        """Raise InputError if the reward cannot work on this machine."""

    async def close(self) -> None:
        """Release its connections."""
