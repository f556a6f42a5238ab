"""When one call for a whole group fails, find the samples that made it fail, and score the rest without them."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from relax_core import Sample, together
from relax_rollout.rewards.outcome import Failure, Outcome

Call = Callable[[Sequence[Sample]], Awaitable[list[Outcome] | Failure]]


async def score_isolating(call: Call, samples: Sequence[Sample], *, independent: bool) -> list[Outcome]:
    """An outcome for each sample. Unless scores are `independent` of each other, all come from one call."""
    if not isinstance(whole := await call(samples), Failure):
        return whole
    if len(samples) == 1:
        return [whole]
    alone = await _each_with(call, samples, [])
    if all(isinstance(result, Failure) for result in alone) and not all(map(_ran_too_long, alone)):
        # A reward that compares samples may fail on any single one, so try each beside two that are known to work.
        alone = await _each_with_a_pair(call, samples) or alone
    outcomes = [result if isinstance(result, Failure) else result[-1] for result in alone]
    rest = [index for index, result in enumerate(alone) if not isinstance(result, Failure)]
    if not rest or (independent and len(rest) == len(samples)):
        return outcomes
    again = await call([samples[index] for index in rest])  # If that is all of them, the failure may have passed.
    if isinstance(again, Failure):
        if independent:
            return outcomes
        again = [replace(again, score=None)] * len(rest)  # No one sample is to blame.
    for index, outcome in zip(rest, again, strict=True):
        outcomes[index] = outcome
    return outcomes


async def _each_with(call: Call, samples: Sequence[Sample], pair: list[Sample]) -> list[list[Outcome] | Failure]:
    return await together(call([*(other for other in pair if other is not sample), sample]) for sample in samples)


async def _each_with_a_pair(call: Call, samples: Sequence[Sample]) -> list[list[Outcome] | Failure] | None:
    for index in range(len(samples) if len(samples) > 2 else 0):
        if not isinstance(await call(pair := [samples[index - 1], samples[index]]), Failure):
            return await _each_with(call, samples, pair)
    return None


def _ran_too_long(result: list[Outcome] | Failure) -> bool:
    return isinstance(result, Failure) and result.kind == "timeout"
