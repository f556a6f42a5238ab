"""The `train-swarm` command."""

import sys
from collections.abc import Sequence

from gsp_agents import StepError
from runkit import CONFIG, Layer, SavedRun, parse_flags, printed, report_command, resolve, run_main
from runkit.sweep import Results, runs_of, write_sweep_report
from swarm_app.api import run
from swarm_app.config import SwarmConfig
from swarm_app.defaults import shown_schema
from swarm_app.diagnosis import HEADLINE
from swarm_app.layering import compose
from swarm_app.sweep import SwarmSweep

_DESCRIPTION = (
    "Deep RL with Global State Prediction for robot swarms. With no arguments it runs the quickstart. "
    "`train-swarm report RUN...` redraws and compares reports."
)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    return run_main(lambda: _run(arguments), failures=(FloatingPointError, StepError))


def _run(argv: Sequence[str]) -> int:
    if argv and argv[0] == "report":
        report_command(
            argv[1:], prog="train-swarm", own_setting="simulator", redraw=_redraw, headline=lambda _: HEADLINE
        )
        return 0
    flags = parse_flags(shown_schema(), argv, prog="train-swarm", description=_DESCRIPTION)
    config = compose(flags.config, Layer(flags.values, "command line"))
    result = run(config, owns_process=True)
    sys.stdout.write(printed(result, dry_run=config.dry_run, eval_only=config.eval_only))
    return result.exit_code


def _redraw(run: SavedRun) -> Sequence[str]:
    """Draws a saved run's or sweep's report again, and returns its warnings."""
    config = resolve(SwarmConfig, Layer(run.settings, str(run.path / CONFIG)))
    if config.is_sweep:
        write_sweep_report(SwarmSweep(), run.path, runs_of(SwarmSweep(), config), Results(run.path))
        return []
    from swarm_app.report import redraw_run_report  # It imports torch.

    return redraw_run_report(run.path, config)
