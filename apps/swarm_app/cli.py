"""The `train-swarm` command."""

import json
import sys
from collections.abc import Sequence

from gsp_agents import StepError
from runkit import Layer, parse_flags, run_main
from swarm_app.api import run
from swarm_app.config import SwarmConfig
from swarm_app.layering import compose

_DESCRIPTION = "Deep RL with Global State Prediction for robot swarms. With no arguments it runs the quickstart."


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    return run_main(lambda: _run(arguments), failures=(FloatingPointError, StepError))


def _run(argv: Sequence[str]) -> int:
    flags = parse_flags(SwarmConfig, argv, prog="train-swarm", description=_DESCRIPTION)
    config = compose(flags.config, Layer(flags.values, "command line"))
    result = run(config, owns_process=True)
    if config.dry_run:
        sys.stdout.writelines(f"{title}: {text}\n" for title, text in result.plan.items())
    elif config.eval_only:
        sys.stdout.writelines(json.dumps(row) + "\n" for row in result.metrics)
    return result.exit_code
