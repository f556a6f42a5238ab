"""What every app's `train` takes and returns: where a run is saved, what to do with it, and the result."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, field_validator

from runkit.checkpoints import CheckpointChoice
from runkit.destination import Destination, home_expanded
from runkit.layers import Layer
from runkit.secrets import scrubbed


class RunOptions(BaseModel):
    """The run"""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )

    folder_prefix: ClassVar[str]
    """How the name of a new folder under runs/ begins."""

    save: Path | None = None
    """The run folder. Unset: the one given to --load, or a new one under runs/."""
    load: Path | None = None
    """A run folder to resume from its last checkpoint, with its settings."""
    # Each app declares these four again, with help text that names its own export flag.
    overwrite: bool = False
    checkpoint: CheckpointChoice = "last"
    eval_only: bool = False
    export_only: bool = False
    dry_run: bool = False
    """Check the settings and inputs, print the plan and stop."""

    @property
    def trains(self) -> bool:
        return not (self.eval_only or self.export_only)

    @property
    def destination(self) -> Destination:
        return Destination(self.folder_prefix, self.save, self.load, self.overwrite)

    @field_validator("save", "load")
    @classmethod
    def _expand_home_in_run_folders(cls, path: Path | None) -> Path | None:
        return path and home_expanded(path)


@dataclass(frozen=True, kw_only=True)
class RunResult:
    folder: Path | None = None
    """The run's or the sweep's folder, if there is one."""
    metrics: list[dict[str, Any]] = field(default_factory=list)
    """The rows of `metrics.jsonl`, the one row of an evaluation alone, or the rows of a sweep's `summary.csv`."""
    plan: dict[str, str] = field(default_factory=dict)
    """The description of the run that --dry-run prints."""
    exit_code: int = 0
    """128 plus the signal's number if one stopped it early, or 1 if a run of a sweep failed."""


def printed(result: RunResult, *, dry_run: bool, eval_only: bool) -> str:
    """What a command writes to stdout. Training writes nothing there."""
    if dry_run:
        return "".join(f"{title}: {text}\n" for title, text in scrubbed(result.plan).items())
    return "".join(json.dumps(row) + "\n" for row in result.metrics) if eval_only else ""


def api_layers(
    config: BaseModel | str | os.PathLike[str] | None, settings: dict[str, Any]
) -> tuple[Path | Layer | None, Layer]:
    """The arguments of an app's `train`, as the config file and the flags that its command would have."""
    flags = Layer(_paths_as_text(settings), "train()")
    if isinstance(config, BaseModel):
        return Layer(_paths_as_text(config.model_dump(exclude_unset=True)), "config"), flags
    return None if config is None else Path(config), flags


def _paths_as_text(value: Any) -> Any:
    """Many settings that take a path also take a name, so their type is `str`."""
    if isinstance(value, dict):
        return {key: _paths_as_text(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_paths_as_text(inner) for inner in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
