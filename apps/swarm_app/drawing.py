"""Episodes of the transport task as SVG. The animation needs no script."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jinja2
import numpy as np
from markupsafe import Markup

from gsp_agents import Array
from runkit import Section
from swarm_sim import ARENA, FIRST_RAY, RAY_RANGE, RAYS, Layout, Tick

# An observation's entries about the goal, and its proximity reading: SCALE / (distance from the robot's rim + OFFSET).
_GOAL_BEARING, _GOAL_ENTRIES = 1, [0, 1, 6]
_READING_SCALE, _READING_OFFSET = 0.0100527, 0.000163

_PATH_FRAMES = 120
_MAX_FRAMES = 240
# An animation has fewer frames if it would exceed either total, so that a large team's page stays small.
_MAX_POSES = 5_000
_MAX_RAYS = 25_000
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
    def of(cls, layout: Layout, ticks: Sequence[Tick], frames: int = _PATH_FRAMES) -> Self:
        """`ticks` are one world's, from the episode's first observation to its last."""
        kept = _spread(len(ticks), frames)
        poses = np.array([tick.payload for tick in ticks])
        return cls(
            layout=layout,
            payload=poses[kept, :2],
            yaw=np.degrees(np.unwrap(poses[:, 2]))[kept, None],
            robots=np.stack([ticks[frame].robot_states[:, :2] for frame in kept], axis=1),
            seconds=sum(int(tick.ticks) for tick in ticks) / _TICKS_PER_SECOND,
            succeeded=bool(ticks[-1].terminated),
        )


@dataclass(frozen=True)
class Robot:
    """One robot over an animation's frames. Angles are degrees anticlockwise from the x axis, and unwrapped."""

    offset: Array
    """[frames, (x, y)] from the payload's centre."""
    heading: Array
    """[frames, 1]"""
    goal: Array | None
    """[frames, 1], the direction in which it senses the goal, if it does."""
    rays: list[tuple[float, str]]
    """Each SVG path of the rays that hit, after the share of the animation at which it appears."""
    fails_at: float | None
    """A share of the animation."""


@dataclass(frozen=True)
class Animation:
    trajectory: Trajectory
    robots: list[Robot]

    @classmethod
    def of(cls, layout: Layout, ticks: Sequence[Tick]) -> Self:
        seen = np.stack([tick.observation for tick in ticks], axis=1)
        positions = np.stack([tick.robot_states[:, :2] for tick in ticks], axis=1)
        offsets = positions - np.array([tick.payload[:2] for tick in ticks])
        headings = np.degrees(np.unwrap(np.stack([tick.headings for tick in ticks], axis=1).astype(np.float64)))
        goals = np.unwrap(headings + seen[..., _GOAL_BEARING], period=360)

        readings = seen[..., FIRST_RAY : FIRST_RAY + RAYS]
        rays_per_frame = max(np.count_nonzero(readings) / len(ticks), 1)
        frames = min(_MAX_FRAMES, _MAX_POSES // len(seen), int(_MAX_RAYS / rays_per_frame))
        kept = _spread(len(ticks), frames)
        # Rays and failures are not interpolated, so each frame's are shown from halfway after the frame before.
        starts = ((np.arange(len(kept)) - 0.5).clip(0) / max(len(kept) - 1, 1)).round(4).tolist()
        alive = np.stack([ticks[frame].alive for frame in kept], axis=1)
        robots = [
            Robot(
                offset=offsets[robot, kept],
                heading=headings[robot, kept, None],
                goal=goals[robot, kept, None] if seen[robot][:, _GOAL_ENTRIES].any() else None,
                rays=_changes(starts, [_rays(headings[robot, frame], readings[robot, frame]) for frame in kept]),
                fails_at=None if alive[robot].all() else starts[alive[robot].argmin()],
            )
            for robot in range(len(seen))
        ]
        return cls(Trajectory.of(layout, ticks, frames), robots)

    @property
    def reach(self) -> float:
        """How far from the payload's centre a ray can end, in metres."""
        return round(self.trajectory.layout.ring_radius + ARENA.robot_radius + RAY_RANGE, 2)


def draw(episodes: Sequence[tuple[Layout, Sequence[Tick]]]) -> list[Section]:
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
    shown = Animation.of(*next(((layout, ticks) for layout, ticks in episodes if layout.blocked), episodes[0]))
    trajectories = [Trajectory.of(layout, ticks) for layout, ticks in episodes]
    return [
        Section("A held-out episode", Markup(macros.animation(shown))),
        Section("Trajectories", Markup(macros.trajectories(trajectories))),
    ]


def _spread(ticks: int, frames: int) -> Array:
    """The indices of at most `frames` evenly spaced ticks, with the first and the last."""
    return np.linspace(0, ticks - 1, min(ticks, frames)).round().astype(int)


def _rays(heading: float, readings: Array) -> str:
    """A path in centimetres, from the robot's centre to the point that each reading implies and back."""
    hits = np.flatnonzero(readings)
    # Noise can make a reading imply more than the sensor's range.
    ranges = np.minimum(_READING_SCALE / readings[hits].astype(np.float64) - _READING_OFFSET, RAY_RANGE)
    ends = 100 * (ARENA.robot_radius + ranges) * np.exp(1j * np.radians(heading + (hits + 0.5) * 360 / RAYS))
    return "M0 0" + "".join(f"l{round(end.real)} {round(end.imag)}z" for end in ends.tolist())


def _changes(starts: Sequence[float], paths: Sequence[str]) -> list[tuple[float, str]]:
    return [(starts[frame], path) for frame, path in enumerate(paths) if not frame or path != paths[frame - 1]]


def _points(rows: Array, separator: str = " ", digits: int = 2) -> str:
    return separator.join(",".join(f"{value:.{digits}f}" for value in row) for row in rows)
