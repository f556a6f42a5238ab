"""Weights & Biases: another view of `metrics.jsonl`."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, field_validator

from runkit.errors import UsageError
from runkit.secrets import redacted


class WandbConfig(BaseModel):
    """Weights & Biases"""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    use_wandb: bool = False
    """Send the settings and metrics to Weights & Biases too."""
    wandb_project: str | None = None
    """The project there."""
    wandb_group: str | None = None
    """The group there. Unset: the name of the run's folder, or of its sweep's."""
    wandb_mode: Literal["online", "offline"] | None = None
    """offline only writes files, for `wandb sync`. Unset: as wandb itself is set up."""

    @field_validator("use_wandb")
    @classmethod
    def _check_installed(cls, wanted: bool) -> bool:
        if wanted and not find_spec("wandb"):
            raise ValueError("needs the wandb extra (relax-gsp[wandb])")
        return wanted


def check_wandb(config: WandbConfig) -> None:
    """Refuse to go online with no login. On a terminal W&B asks for one instead. Nothing is sent."""
    if not config.use_wandb or config.wandb_mode == "offline":
        return
    import wandb

    with _calling_wandb():
        if wandb.setup().settings.mode not in ("offline", "dryrun", "disabled"):
            wandb.login(verify=False)


@contextmanager
def wandb_log(config: WandbConfig, folder: Path) -> Iterator[Callable[[int, Mapping[str, float]], None]]:
    """A function that logs a step's metrics. Each invocation is a W&B run."""
    if not config.use_wandb:
        yield lambda step, metrics: None
        return
    import wandb

    with _calling_wandb():
        run = wandb.init(
            project=config.wandb_project,
            group=config.wandb_group or folder.resolve().name,
            name=folder.resolve().name,
            dir=folder,
            mode=config.wandb_mode,
            config=redacted(config.model_dump(mode="json")),
            settings=wandb.Settings(console="off", quiet=True),
        )
    with run:
        # Use a custom step axis, because W&B's built-in step cannot go back, and ours does after a restore.
        run.define_metric("*", step_metric="step")
        yield lambda step, metrics: run.log({"step": step, **metrics})


@contextmanager
def _calling_wandb() -> Iterator[None]:
    import wandb

    # W&B records the command line, which may hold secrets. The redacted config has the same information.
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    except wandb.errors.Error as error:
        cause = str(error).rstrip(".")
        raise UsageError(f"use_wandb: {cause}. Run `wandb login`, or set --wandb-mode offline.") from None
    finally:
        sys.argv = arguments
