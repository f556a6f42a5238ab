"""The swarm run's `report.html`."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from gsp_agents import Actor
from runkit import Section, read_config, read_metrics, table, write_report
from swarm_app.builtin import BuiltinEnvironment
from swarm_app.drawing import Episode, animation, trajectories
from swarm_app.examiner import Examiner
from swarm_app.lending import SharedWorlds

_HEADLINE = ("eval/success_rate", "eval/return", "gsp/r2")
_COMPARED = ("eval/success_rate", "eval/success_rate_blocked", "eval/return", "eval/steps")


def write_run_report(
    run: Path, plan: Mapping[str, str], examiner: Examiner | None = None, actor: Actor | None = None
) -> None:
    """With an examiner and an actor, the report also shows the policy at work, beside the baselines."""
    metrics = read_metrics(run)
    evaluated = [row for row in metrics if row.get("eval/return") is not None]
    results = {
        name: f"{evaluated[-1][name]:,.5g}" for name in _HEADLINE if evaluated and evaluated[-1].get(name) is not None
    }
    sections = []
    with suppress(InterruptedError):  # A run that is told to stop does not wait for more episodes.
        sections = _held_out_episodes(examiner, actor) if examiner and actor else []
    write_report(
        run / "report.html",
        title=run.resolve().name,
        summary=results | dict(plan),
        metrics=metrics,
        headline=_HEADLINE,
        sections=sections,
        config=read_config(run / "config.yaml").values,
    )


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
