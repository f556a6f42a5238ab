"""Builds the transport task in a running CoppeliaSim: `python -m swarm_app.coppelia_scene --help`."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from gsp_agents import CoppeliaSimulator, Host, build_coppelia_scene
from runkit import Layer, UsageError, home_expanded, parse_flags, read_config, resolve, run_main
from swarm_app.errors import as_usage_errors
from swarm_sim import TransportConfig

logger = logging.getLogger("swarm_app.coppelia_scene")  # Under -m, its own name is __main__.

_TASK = TransportConfig.model_fields


class BuildConfig(BaseModel):
    """The scene"""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    save: Path
    """The .ttt file to write, on CoppeliaSim's machine."""
    overwrite: bool = False
    """Replace that file. One on another machine is always replaced."""
    num_robots: Annotated[int, _TASK["num_robots"]] = _TASK["num_robots"].default
    num_obstacles: Annotated[int, _TASK["num_obstacles"]] = _TASK["num_obstacles"].default
    use_gate: Annotated[bool, _TASK["use_gate"]] = False
    host: Host = "127.0.0.1"
    """Where CoppeliaSim runs."""
    port: int = Field(default=CoppeliaSimulator.default_port, ge=1, le=65_535)
    """The port of its remote API."""
    simulator_timeout: float = Field(default=60.0, gt=0, le=10**6)
    """Seconds to wait for each answer."""


def build(config: BuildConfig) -> None:
    file = home_expanded(config.save).absolute()
    if file.suffix != ".ttt":
        raise UsageError(f"save: {config.save} should end in .ttt")
    if file.exists() and not config.overwrite:
        raise UsageError(f"save: {file} exists. Replace it with --overwrite.")
    with as_usage_errors():
        build_coppelia_scene(CoppeliaSimulator(**config.model_dump(exclude={"save", "overwrite"})), file)
    logger.info("Scene: %s", file)


def main(argv: Sequence[str] | None = None) -> int:
    def run() -> None:
        flags = parse_flags(
            BuildConfig,
            sys.argv[1:] if argv is None else argv,
            prog="python -m swarm_app.coppelia_scene",
            description="Builds the transport task in the new scene of a running CoppeliaSim, and saves it.",
        )
        files = [read_config(home_expanded(flags.config))] if flags.config else []
        build(resolve(BuildConfig, *files, Layer(flags.values, "command line")))

    return run_main(run)


if __name__ == "__main__":
    raise SystemExit(main())
