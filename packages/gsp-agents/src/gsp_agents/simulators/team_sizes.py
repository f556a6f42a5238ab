"""The `num_robots` setting where it may list several team sizes."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag

from swarm_sim import TransportConfig


def _not_joined(given: object) -> object:
    if isinstance(given, str) and len(re.findall(r"\d+", given)) > 1 and "." not in given:
        raise ValueError("should be one number, or a list: 4 8 16 as a flag, and [4, 8, 16] without quotes in YAML")
    return given


def _normalized(sizes: int | tuple[int, ...]) -> int | tuple[int, ...]:
    """Equal mixes are stored alike, and a list of one size as that number."""
    if isinstance(sizes, int):
        return sizes
    if len(set(sizes)) < len(sizes):
        raise ValueError("should name each size once")
    return tuple(sorted(sizes)) if len(sizes) > 1 else sizes[0]


_Size = Annotated[int, *TransportConfig.model_fields["num_robots"].metadata]
# The discriminator keeps an error about one number from also complaining that it is not a list.
TeamSizes = Annotated[
    Annotated[_Size, Tag("one")] | Annotated[tuple[_Size, ...], Field(min_length=1), Tag("several")],
    Discriminator(lambda given: "several" if isinstance(given, list | tuple) else "one"),
    BeforeValidator(_not_joined),
    AfterValidator(_normalized),
]


def listed_sizes(num_robots: int | tuple[int, ...]) -> tuple[int, ...]:
    return num_robots if isinstance(num_robots, tuple) else (num_robots,)


def scenarios(config: TransportConfig) -> list[TransportConfig]:
    """The config with each of its team sizes in turn, from the smallest."""
    return [config.model_copy(update={"num_robots": size}) for size in listed_sizes(config.num_robots)]
