"""Episodes of the transport task as SVG. The animation needs no script."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jinja2
import numpy as np
from markupsafe import Markup

from gsp_agents import Array
from runkit import Section
from swarm_sim import ARENA, Layout, Tick

_MAX_FRAMES = 120
_TICKS_PER_SECOND = 10


@dataclass(frozen=True)
class Trajectory:
    layout: Layout
    payload: Array
    """[frames, (x, y)]"""
    yaw: Array
    """[frames, 1] in degrees, without the jumps of a wrapped angle."""
    robots: Array
    """[robots, frames, (x, y)]"""
    seconds: float
    succeeded: bool

    @classmethod
    def of(cls, layout: Layout, ticks: Sequence[Tick]) -> Self:
        """`ticks` are one world's, from the episode's first observation to its last."""
        kept = np.linspace(0, len(ticks) - 1, min(len(ticks), _MAX_FRAMES)).round().astype(int)
        poses = np.array([tick.payload for tick in ticks])
        return cls(
            layout=layout,
            payload=poses[kept, :2],
            yaw=np.degrees(np.unwrap(poses[:, 2]))[kept, None],
            robots=np.stack([ticks[frame].robot_states[:, :2] for frame in kept], axis=1),
            seconds=sum(int(tick.ticks) for tick in ticks) / _TICKS_PER_SECOND,
            succeeded=bool(ticks[-1].terminated),
        )


def draw(trajectories: Sequence[Trajectory]) -> list[Section]:
    """An animation of one episode, blocked by an obstacle if any is, and the paths of all."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("swarm_app"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["points"] = _points
    macros: Any = environment.get_template("episodes.html.jinja", globals={"arena": ARENA}).module
    shown = next((each for each in trajectories if each.layout.blocked), trajectories[0])
    return [
        Section("A held-out episode", Markup(macros.animation(shown))),
        Section("Trajectories", Markup(macros.trajectories(trajectories))),
    ]


def _points(rows: Array, separator: str = " ") -> str:
    return separator.join(",".join(f"{value:.2f}" for value in row) for row in rows)
