"""The swarm run's `report.html`."""

import logging
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal

from markupsafe import Markup

from gsp_agents import Actor, BuiltinEnvironment, Evaluator, SharedEnvironment, cpu_threads
from runkit import Checkpoints, SavedRun, Section, UsageError, format_number, table, write_report
from swarm_app.checkpoint import Checkpoint
from swarm_app.config import SwarmConfig
from swarm_app.diagnosis import HEADLINE, diagnose
from swarm_app.drawing import draw
from swarm_app.environments import open_environment, open_evaluator
from swarm_app.errors import as_usage_errors
from swarm_app.user_code import load_parts

logger = logging.getLogger(__name__)

_Baseline = Literal["scripted", "random"]
_Scores = dict[str, dict[str, float]]
"""Each policy's metrics. The run's own policy comes first."""

_COMPARED = {
    "eval/success_rate": "Success rate",
    "eval/success_rate_blocked": "With the path blocked",
    "eval/return": "Mean return",
    "eval/steps": "Mean steps",
}


def write_run_report(path: Path, evaluator: Evaluator | None = None, actor: Actor | None = None) -> list[str]:
    """Returns its warnings, which are logged too.

    An evaluator adds the baselines and the episodes of `actor`, or those of the baseline that the run evaluated.
    """
    run = SavedRun.read(path)
    results = {name: f"{values[-1]:,.5g}" for name in HEADLINE if (values := run.column(name))}
    lead, references, drawings = None, None, list[Section]()
    with suppress(InterruptedError):  # A run that is told to stop does not wait for more episodes.
        if evaluator:
            scores, drawings = _play(evaluator, actor, run.settings.get("baseline"))
            if scores:
                lead, references = _result(scores, evaluator.environment.spec.worlds), _references(scores)
    if lead:
        results = {name: text for name, text in results.items() if name not in _COMPARED}
    # Only the task stays above the curves, so that they follow the result closely.
    task = {title: text for title, text in run.plan.items() if title == "Task"}
    plan = [Section("Plan", table(("Part", "Description"), run.plan.items()))] if run.plan else []
    for warning in (warnings := diagnose(run)):
        logger.warning("%s", warning)
    write_report(
        path / "report.html",
        title=path.resolve().name,
        lead=lead,
        summary=task | results,
        warnings=warnings,
        metrics=run.metrics,
        headline=HEADLINE,
        references=references,
        sections=[*drawings, *plan],
        config=run.settings,
    )
    return warnings


def redraw_run_report(path: Path, config: SwarmConfig) -> list[str]:
    """Plays the last checkpoint's policy, or the run's baseline, again if it can, for the episodes and the result."""
    config = config.model_copy(update={"device": "cpu"})
    try:
        if (config.baseline or Checkpoints(path).steps()) and not config.is_external:
            with cpu_threads(config.threads), closing(open_environment(config, 1)) as one_world:
                actor = None
                if not config.baseline:
                    with as_usage_errors():
                        actor = Actor(config, one_world.spec, load_parts(config))
                    Checkpoint.read(path).load_policy(actor)
                with open_evaluator(config, one_world) as evaluator:
                    return write_run_report(path, evaluator, actor)
    except UsageError as error:
        logger.warning("%s: the report has no episodes, as its policy cannot be played: %s", path, error)
    return write_run_report(path)


def _play(evaluator: Evaluator, actor: Actor | None, baseline: _Baseline | None) -> tuple[_Scores, list[Section]]:
    """The scores of the run's own policy and then of the baselines, and drawings of the former's episodes."""
    environment, drawings = evaluator.environment, []
    if isinstance(environment, SharedEnvironment):  # An external simulator is too slow for extra episodes.
        return {}, []
    if actor:
        scores = {"trained": evaluator.score(actor)}
    elif baseline:
        scores = {baseline: evaluator.score_baseline(baseline)}
    else:
        return {}, []
    if isinstance(environment, BuiltinEnvironment):
        layout = environment.layout
        drawings = draw([(layout(world), ticks) for world, ticks in enumerate(environment.traces)])
    if "scripted" not in scores and evaluator.simulator.scripted_policy(continuous=not environment.spec.action_count):
        scores["scripted"] = evaluator.score_baseline("scripted")
    if "random" not in scores:
        scores["random"] = evaluator.score_baseline("random")
    return scores, drawings


def _result(scores: _Scores, episodes: int) -> Section:
    found = {name: None for metrics in scores.values() for name in metrics}
    titles = {name: title for name, title in _COMPARED.items() if name in found}
    titles |= {name: f"Success, {name.split('_')[-2]} robots" for name in found if name.endswith("_robots")}
    columns = list(titles)
    rows = ([policy, *(metrics.get(name) for name in columns)] for policy, metrics in scores.items())
    compared = table(["Policy", *titles.values()], rows)
    return Section("Result", Markup("<p>{}</p>{}").format(_sentence(scores, episodes), compared))


def _sentence(scores: _Scores, episodes: int) -> str:
    """Compares success rates, or returns if the task has no goal."""
    own, *others = scores
    played = f"{episodes:,} held-out episode{'s' * (episodes != 1)}"
    if all("eval/success_rate" in metrics for metrics in scores.values()):
        said = {policy: f"{100 * metrics['eval/success_rate']:.3g}%" for policy, metrics in scores.items()}
        result = f"The {own} policy succeeded in {said[own]} of {played}"
    else:
        said = {policy: format_number(metrics["eval/return"]) for policy, metrics in scores.items()}
        result = f"The {own} policy had a mean return of {said[own]} over {played}"
    against = " and ".join(f"{said[policy]} for the {policy} policy" for policy in others)
    return f"{result}, against {against}." if others else f"{result}."


def _references(scores: _Scores) -> dict[str, dict[str, float]]:
    baselines = list(scores)[1:]
    return {name: {each: scores[each][name] for each in baselines if name in scores[each]} for name in _COMPARED}
