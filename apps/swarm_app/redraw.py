"""`train-swarm report`: a saved run's or sweep's report, drawn again."""

import logging
from collections.abc import Sequence
from contextlib import closing

from runkit import CONFIG, Checkpoints, Layer, SavedRun, UsageError, resolve
from runkit.sweep import Results, runs_of, write_sweep_report
from swarm_app.config import SwarmConfig
from swarm_app.sweep import SwarmSweep

logger = logging.getLogger(__name__)


def redraw(run: SavedRun) -> Sequence[str]:
    """Returns the warnings."""
    config = resolve(SwarmConfig, Layer(run.settings, str(run.path / CONFIG)))
    # Imported here, as it imports torch.
    from swarm_app.report import write_run_report

    if config.is_sweep:
        write_sweep_report(SwarmSweep(), run.path, runs_of(SwarmSweep(), config), Results(run.path))
        return []
    try:
        if Checkpoints(run.path).steps() and not config.is_external:
            return _with_episodes(run, config)
    except UsageError as error:
        logger.warning("%s: the report has no episodes, as its policy cannot be played: %s", run.path, error)
    return write_run_report(run.path)


def _with_episodes(run: SavedRun, config: SwarmConfig) -> Sequence[str]:
    from gsp_agents import Actor, cpu_threads
    from swarm_app.checkpoint import Checkpoint
    from swarm_app.custom import load_parts
    from swarm_app.environments import open_environment, open_evaluator
    from swarm_app.errors import as_usage_errors
    from swarm_app.modes import load_policy
    from swarm_app.report import write_run_report

    config = config.model_copy(update={"device": "cpu"})
    with cpu_threads(config.threads), closing(open_environment(config, 1)) as one_world:
        with as_usage_errors():
            actor = Actor(config, one_world.spec, load_parts(config))
        load_policy(actor, Checkpoint.read(run.path))
        with open_evaluator(config, one_world) as evaluator:
            return write_run_report(run.path, evaluator, actor)
