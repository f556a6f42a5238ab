"""What a sweep needs from the app whose runs it launches."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from runkit.errors import UsageError
from runkit.layers import Layer
from runkit.run_options import RunResult
from runkit.sweep.config import Settings, SweepConfig
from runkit.sweep.process import Launch
from runkit.sweep.results import Metrics, Result

Config = TypeVar("Config", bound=SweepConfig)


@dataclass(frozen=True)
class ReportColumns:
    """The metrics that a sweep's report shows. Each maps a metric's key to its label."""

    scores: Mapping[str, str]
    """Plotted, and compared between arms."""
    others: Mapping[str, str] = field(default_factory=dict)
    """Shown beside the scores."""
    ablations: Mapping[str, str] = field(default_factory=dict)
    """By suffix: the metric `SCORE_SUFFIX` is compared with `SCORE` of the same run."""
    first_step: int = 0
    """Where the curves begin."""


class SweepApp(ABC, Generic[Config]):
    """Each run's process makes its own instance, by the class's name and with no arguments."""

    input_error: type[ValueError] = UsageError
    """What the app raises for invalid input."""
    derived: Collection[str]
    """The settings that follow from others unless they are chosen. Each arm works them out anew."""
    fixed: Collection[str]
    """The settings that belong to the invocation, and so cannot differ between the runs."""
    incidental: Collection[str]
    """The settings that change no result, and so may change after a run has finished."""

    @abstractmethod
    def storable(self, config: Config) -> Config:
        """The settings that repeat the sweep from any working directory, into any folder."""

    @abstractmethod
    def compose(self, base: Layer | None, changes: Layer) -> Config:
        """The config of one run or test. Another arm may use a setting that this one does not."""

    @abstractmethod
    def settings_of(self, result: Result) -> Settings:
        """Every setting that a finished run had, including those that its release did not store."""

    @abstractmethod
    def dry_run(self, config: Config, sweep: Config) -> tuple[int, int]:
        """Check one run of `sweep`. Returns the bytes of a checkpoint, and the most that the run holds at a time."""

    @abstractmethod
    def most_jobs(self, sweep: Config) -> int:
        """The most runs that are under way at a time, for the disk check."""

    @abstractmethod
    def launcher(self, sweep: Config) -> AbstractContextManager[tuple[Launch, int]]:
        """A function that runs one job, and how many may run at a time."""

    @abstractmethod
    def train(self, config: Config) -> RunResult:
        """Called in the run's own process."""

    @abstractmethod
    def evaluate(self, config: Config) -> Metrics:
        """Run one test, in the run's own process. Empty if the test does not apply to this policy."""

    @abstractmethod
    def columns(self, metrics: Metrics) -> ReportColumns:
        """What to show of runs that have these metrics."""

    def export_size(self, config: Config, sweep: Config) -> tuple[Path, int] | None:
        """If the sweep exports its runs: the folder for all of them, and the bytes that this run will add."""
        return None

    def export_settings(self, run: Path, sweep: Config) -> Settings:
        """The settings that export the run in this folder. Empty if the sweep asks for no export, or it is there.

        Refuses a target that is in use.
        """
        return {}

    def export_flags(self, sweep: Config) -> list[str]:
        """The flags that a resumed sweep must be given again."""
        return []

    def curves(self, metrics: Metrics) -> Collection[str]:
        """The metrics whose value at every step is kept in the sweep's record."""
        return self.columns(metrics).scores
