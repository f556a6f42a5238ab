"""`train-swarm report`: a saved run's or sweep's report, drawn again."""

import logging
from collections.abc import Sequence
from contextlib import closing

from runkit import Checkpoints, Layer, SavedRun, UsageError, resolve
from runkit.ownership import CONFIG
from runkit.sweep import Results, runs_of, write_sweep_report
from swarm_app.config import SwarmConfig
from swarm_app.sweep import SwarmSweep

logger = logging.getLogger(__name__)


def redraw(run: SavedRun) -> Sequence[str]:
    """Returns the warnings."""
    config = resolve(SwarmConfig, Layer(run.settings, str(run.path / CONFIG)))
    # Imported here, as it brings in torch.
    from swarm_app.report import write_run_report

    if config.is_sweep:
        write_sweep_report(SwarmSweep(), run.path, runs_of(SwarmSweep(), config), Results(run.path))
        return []
    if not config.is_outside and Checkpoints(run.path).steps():
        try:
            return _with_episodes(run, config)
        except UsageError as error:
            logger.warning("%s: the report has no episodes, as its policy cannot be played: %s", run.path, error)
    return write_run_report(run.path)


def _with_episodes(run: SavedRun, config: SwarmConfig) -> Sequence[str]:
    from gsp_agents import Actor
    from swarm_app.actions import take_policy
    from swarm_app.custom import load_parts
    from swarm_app.environments import open_environment
    from swarm_app.examiner import Examiner
    from swarm_app.report import write_run_report
    from swarm_app.saved_run import Checkpoint, refusals_as_mistakes
    from swarm_app.single_run import torch_set_up

    config = config.model_copy(update={"device": "cpu"})
    with torch_set_up(config.threads), closing(open_environment(config, 1)) as one_world:
        with refusals_as_mistakes():
            actor = Actor(config, one_world.spec, load_parts(config))
        take_policy(actor, Checkpoint.read(run.path))
        examiner = Examiner(config, lambda: False)
        with closing(examiner.environment):
            return write_run_report(run.path, examiner, actor)
