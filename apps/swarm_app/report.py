"""The swarm run's `report.html`."""

import logging
from contextlib import closing, suppress
from pathlib import Path

from gsp_agents import Actor, BuiltinEnvironment, Evaluator, SharedEnvironment, cpu_threads
from runkit import Checkpoints, SavedRun, Section, UsageError, table, write_report
from swarm_app.checkpoint import Checkpoint
from swarm_app.config import SwarmConfig
from swarm_app.diagnosis import HEADLINE, diagnose
from swarm_app.drawing import Trajectory, draw
from swarm_app.environments import open_environment, open_evaluator
from swarm_app.errors import as_usage_errors
from swarm_app.user_code import load_parts

logger = logging.getLogger(__name__)

_COMPARED = ("eval/success_rate", "eval/success_rate_blocked", "eval/return", "eval/steps")


def write_run_report(path: Path, evaluator: Evaluator | None = None, actor: Actor | None = None) -> list[str]:
    """Returns its warnings, which are logged too. An evaluator and an actor add episodes and the baselines."""
    run = SavedRun.read(path)
    results = {name: f"{values[-1]:,.5g}" for name in HEADLINE if (values := run.column(name))}
    sections = []
    with suppress(InterruptedError):  # A run that is told to stop does not wait for more episodes.
        sections = _held_out_episodes(evaluator, actor) if evaluator and actor else []
    for warning in (warnings := diagnose(run)):
        logger.warning("%s", warning)
    write_report(
        path / "report.html",
        title=path.resolve().name,
        summary=results | run.plan,
        warnings=warnings,
        metrics=run.metrics,
        headline=HEADLINE,
        sections=sections,
        config=run.settings,
    )
    return warnings


def redraw_run_report(path: Path, config: SwarmConfig) -> list[str]:
    """Plays the last checkpoint's policy again if it can, for the episodes and the baselines."""
    config = config.model_copy(update={"device": "cpu"})
    try:
        if Checkpoints(path).steps() and not config.is_external:
            with cpu_threads(config.threads), closing(open_environment(config, 1)) as one_world:
                with as_usage_errors():
                    actor = Actor(config, one_world.spec, load_parts(config))
                Checkpoint.read(path).load_policy(actor)
                with open_evaluator(config, one_world) as evaluator:
                    return write_run_report(path, evaluator, actor)
    except UsageError as error:
        logger.warning("%s: the report has no episodes, as its policy cannot be played: %s", path, error)
    return write_run_report(path)


def _held_out_episodes(evaluator: Evaluator, actor: Actor) -> list[Section]:
    if isinstance(evaluator.environment, SharedEnvironment):  # An external simulator is too slow for extra episodes.
        return []
    environment, scores, drawings = evaluator.environment, {"trained": evaluator.score(actor)}, []
    if isinstance(environment, BuiltinEnvironment):
        layout = environment.layout
        drawings = draw([Trajectory.of(layout(world), ticks) for world, ticks in enumerate(environment.traces)])
    if evaluator.simulator.scripted_policy(continuous=actor.config.continuous):
        scores["scripted"] = evaluator.score_baseline("scripted")
    scores["random"] = evaluator.score_baseline("random")
    columns = [name for name in _COMPARED if name in scores["trained"]]
    rows = ([policy, *(metrics.get(name) for name in columns)] for policy, metrics in scores.items())
    return [Section("Beside the baselines", table(["policy", *columns], rows)), *drawings]
