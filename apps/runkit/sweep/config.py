"""A sweep's settings."""

from typing import Annotated, Any, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from runkit.errors import UsageError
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

    def check_same_kind(self, *, loads_a_sweep: bool) -> None:
        """Refuse to resume a sweep as one run, or one run as a sweep."""
        if self.is_sweep != loads_a_sweep:
            raise UsageError(
                f"load: {self.load} holds {'a sweep' if loads_a_sweep else 'one run'}, and cannot go on as the other "
                f"kind. To start anew with its settings, use --config {self.load}/config.yaml in place of --load."
            )

    @model_validator(mode="after")
    def _check_sweep_settings(self) -> Self:
        if self.is_sweep and not self.trains:
            key = "eval_only" if self.eval_only else "export_only"
            raise ValueError(f"{key} is for one run. Give --load one of the folders in the sweep's runs/.")
        if self.jobs and not self.is_sweep:
            raise ValueError("jobs is for a sweep: set seeds or grid.")
        return self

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
