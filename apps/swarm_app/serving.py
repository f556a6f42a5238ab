"""The `serve-swarm` command."""

import logging
import sys
from collections.abc import Sequence
from typing import Literal

from pydantic import Field, PositiveInt, field_validator

from gsp_agents import ArgosSimulator, Host, Ports, TeamSizes, format_address
from runkit import Layer, UsageError, home_expanded, parse_flags, read_config, resolve, run_main
from swarm_sim import ScenarioConfig, SimulatorServer
from swarm_zmq import EndpointError, ProtocolError, SimulatorEnd

logger = logging.getLogger(__name__)

_DESCRIPTION = "Serves the built-in simulator over the ARGoS protocol, to train-swarm --simulator argos."


class ServingConfig(ScenarioConfig):
    """Serving"""

    # It takes a list only to refuse it with a reason, since train-swarm's flag of this name takes one.
    num_robots: TeamSizes = ScenarioConfig.model_fields["num_robots"].default  # type: ignore[assignment]
    """Robots that grip the payload: one number."""
    port: Ports = (ArgosSimulator.default_port,)
    """The trainer's ports. Each gets a world of its own."""
    host: Host = "127.0.0.1"
    """The trainer's address."""
    form: Literal["classic", "prism"] = "classic"
    """The form of the messages. The payload is a disc in both."""
    num_episodes: PositiveInt | None = None
    """Episodes at each port before the experiment ends. Unset: it never does."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Chooses the episodes. Give each process its own."""
    held_out: bool = False
    """Play the held-out starts of that seed, on which no run trains."""
    trainer_timeout: float = Field(60.0, gt=0, le=10**6)
    """Seconds to wait for the trainer, at the start and at every tick."""

    @field_validator("num_robots")
    @classmethod
    def _refuse_several_sizes(cls, sizes: object) -> object:
        if isinstance(sizes, tuple):
            raise ValueError("should be one number, as a trainer needs the same team at all of its ports")
        return sizes


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    return run_main(lambda: _run(arguments), failures=(ProtocolError,))


def _run(argv: Sequence[str]) -> None:
    flags = parse_flags(ServingConfig, argv, prog="serve-swarm", description=_DESCRIPTION)
    file = [read_config(home_expanded(flags.config))] if flags.config else []
    config = resolve(ServingConfig, *file, Layer(flags.values, "command line"))
    server = SimulatorServer(
        config, len(config.port), seed=config.seed, held_out=config.held_out, prism=config.form == "prism"
    )
    try:
        end = SimulatorEnd(config.port, server.handshake, host=config.host, timeout=config.trainer_timeout)
    except EndpointError as error:
        raise UsageError(str(error)) from None
    with end:
        logger.info("Serving %d world(s) to %s", len(config.port), format_address(config.host, config.port))
        server.serve(end, config.num_episodes)
    logger.info("%d of %d episodes reached the goal.", server.successes, sum(server.episodes))
