"""A sweep's settings."""

from typing import Annotated, Any

from pydantic import Field, JsonValue, field_validator

from runkit.run_options import RunOptions

SWEEP_KEYS = frozenset({"seeds", "grid", "tests", "jobs"})

Settings = dict[str, Any]
Name = Annotated[str, Field(min_length=1, max_length=200, coerce_numbers_to_str=True)]
Named = dict[Name, dict[str, JsonValue] | None]


class SweepConfig(RunOptions):
    """Sweeps"""

    seeds: tuple[Annotated[int, Field(ge=0, lt=2**32)], ...] = ()
    """Train once with each of these, in place of --seed."""
    grid: dict[Name, list[JsonValue] | Named] = Field({})
    """Train every combination. An axis is a setting with a list of values, or any name with named sets of settings."""
    tests: Named = Field({})
    """Named sets of settings, under each of which every trained policy is evaluated."""
    jobs: int | None = Field(None, ge=1, le=4096)
    """Runs at a time. Unset: as many as the cores hold, at --threads each."""

    @property
    def is_sweep(self) -> bool:
        return bool(self.seeds or self.grid or self.tests)

    @field_validator("seeds", mode="before")
    @classmethod
    def _refuse_a_count(cls, given: object) -> object:
        if isinstance(given, int):
            raise ValueError("should list the seeds, such as [1, 2, 3]")
        return given

    @field_validator("seeds")
    @classmethod
    def _each_once(cls, seeds: tuple[int, ...]) -> tuple[int, ...]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("should name each seed once")
        return seeds

    @field_validator("grid")
    @classmethod
    def _no_empty_axis(cls, grid: dict[str, Any]) -> dict[str, Any]:
        if empty := [axis for axis, values in grid.items() if not values]:
            raise ValueError(f"{empty[0]} should have at least one value")
        return grid
