"""Generation: tokens in, tokens out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from relax_core.sample import Experts, Media, Status
from relax_core.seams.weights import WeightReceiver
from relax_core.token_sets import SamplingMask


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Temperature 0 is greedy. A `top_k` under 1 keeps every token. The model's own end tokens always stop."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Request:
    """The random draw for a token depends on `seed` and the token's position, and on nothing else."""

    id: str
    tokens: Sequence[int]
    sampling: SamplingParams
    media: Sequence[Media] = ()
    seed: int = 0
    session: str = ""
    """Names the group or conversation. Its requests share a prefix, so a router keeps them on one engine."""
    resumed: int = 0
    """How many of `tokens`, at their end, begin the response. They count for its text and stop strings."""
    min_version: int = 0
    """A served engine holds the request back until its weights are this new."""
    return_routed_experts: bool = False
    routed_experts_start: int = 0
    """How many of `tokens`, at their start, the caller already knows the experts of."""
    return_sampling_mask: bool = False
    """It needs a temperature above 0, and a `top_k` of at most `MAX_SAMPLING_MASK`."""


@dataclass(frozen=True, kw_only=True)
class Generation:
    """The new tokens, the stopping one included, each with its log-prob and the weight version that sampled it.

    Log-probs are taken after temperature and before top-p and top-k. Greedy ones are unscaled.
    """

    tokens: list[int]
    log_probs: list[float]
    versions: list[int]
    text: str
    status: Status
    routed_experts: Experts | None = None
    """If asked for: those of the request's tokens from its `routed_experts_start` on, and then of the new ones.

    The last token has not been through the model, so it has -1.
    """
    sampling_mask: SamplingMask | None = None
    """If asked for: the set that each new token was drawn from."""


class Engine(WeightReceiver, Protocol):
    async def generate(self, request: Request) -> Generation:
        """Cancelling the call drops the request."""

    async def abort(self, request_id: str) -> None:
        """Make that request's `generate` return what it has so far, as aborted."""

    async def sleep(self) -> None:
        """Give up the cache's memory. Requests wait until `wake`."""

    async def wake(self) -> None: ...

    async def close(self) -> None: ...
