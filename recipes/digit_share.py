"""A reward for answering with numbers instead of words."""

from relax_core import Sample


async def reward(sample: Sample) -> float:
    return sum(map(str.isdigit, sample.response)) / max(1, len(sample.response))
