"""The swarm run's `report.html`."""

import logging
from contextlib import suppress
from pathlib import Path

from gsp_agents import Actor
from runkit import SavedRun, Section, table, write_report
from swarm_app.builtin import BuiltinEnvironment
from swarm_app.diagnosis import HEADLINE, diagnose
from swarm_app.drawing import Episode, animation, trajectories
from swarm_app.examiner import Examiner
from swarm_app.lending import SharedWorlds

logger = logging.getLogger(__name__)

_COMPARED = ("eval/success_rate", "eval/success_rate_blocked", "eval/return", "eval/steps")


def write_run_report(path: Path, examiner: Examiner | None = None, actor: Actor | None = None) -> list[str]:
    """Returns its warnings, which are logged too. An examiner and an actor add episodes and the baselines."""
    run = SavedRun.read(path)
    results = {name: f"{values[-1]:,.5g}" for name in HEADLINE if (values := run.column(name))}
    sections = []
    with suppress(InterruptedError):  # A run that is told to stop does not wait for more episodes.
        sections = _held_out_episodes(examiner, actor) if examiner and actor else []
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


def _held_out_episodes(examiner: Examiner, actor: Actor) -> list[Section]:
    if isinstance(examiner.environment, SharedWorlds):  # An outside simulator's episodes are too dear for this.
        return []
    environment, scores, drawings = examiner.environment, {"trained": examiner.score(actor)}, []
    if isinstance(environment, BuiltinEnvironment):
        episodes = [Episode.of(environment.simulator.layout(n), ticks) for n, ticks in enumerate(environment.traces)]
        shown = next((episode for episode in episodes if episode.layout.blocked), episodes[0])
        drawings = [Section("A held-out episode", animation(shown)), Section("Trajectories", trajectories(episodes))]
        scores["scripted"] = examiner.score_baseline("scripted")
    scores["random"] = examiner.score_baseline("random")
    columns = [name for name in _COMPARED if name in scores["trained"]]
    rows = ([policy, *(figures.get(name) for name in columns)] for policy, figures in scores.items())
    return [Section("Beside the baselines", table(["policy", *columns], rows)), *drawings]
