"""Scenes placed by hand, and ways to run them."""

import numpy as np

from swarm_sim import Tick, Transport, TransportConfig


def scene(payload=(-5, 0, 0), headings=0.0, wheels=0.0, obstacles=None, gate_walls=None, fail_ticks=None, **settings):
    """One continuous world and its first tick. Headings and wheels are broadcast over the robots."""
    config = TransportConfig(num_obstacles=len(obstacles or ()), use_gate=gate_walls is not None, **settings)
    sim = Transport(config, 1, continuous=True)
    sim.reset(0)
    return sim, sim.place(
        0,
        payload=payload,
        headings=np.broadcast_to(headings, sim.robots),
        wheels=np.broadcast_to(wheels, (sim.robots, 2)),
        obstacles=obstacles,
        gate_walls=gate_walls,
        fail_ticks=fail_ticks,
    )


def coast(sim: Transport, steps: int = 1) -> Tick:
    """Steps with the wheels left as they are."""
    for _ in range(steps):
        tick = sim.step(np.zeros((sim.worlds, sim.robots, 2)))
    return tick


def random_actions(sim: Transport, rng: np.random.Generator) -> np.ndarray:
    if sim.continuous:
        return rng.uniform(-1, 1, (sim.worlds, sim.robots, 2))
    return rng.integers(sim.action_count, size=(sim.worlds, sim.robots))


def assert_same(ours: Tick, theirs: Tick, rows=slice(None), their_rows=slice(None)) -> None:
    for name, a, b in zip(Tick._fields, ours, theirs, strict=True):
        np.testing.assert_array_equal(a[rows], b[their_rows], err_msg=name)


def distance_to_scenery(layout, points: np.ndarray) -> np.ndarray:
    """From points [..., 2] to the nearest obstacle, gate wall or wall."""
    nearest = np.full(points.shape[:-1], np.inf)
    for centre in layout.obstacles:
        nearest = np.minimum(nearest, np.linalg.norm(points - centre, axis=-1) - 0.5)
    for wall in layout.gate_walls:
        nearest = np.minimum(nearest, np.linalg.norm(points - points.clip(wall[:2], wall[2:]), axis=-1))
    for a, b in layout.walls.reshape(-1, 2, 2):
        along = ((points - a) @ (b - a) / max((b - a) @ (b - a), 1e-12)).clip(0, 1)[..., None]
        nearest = np.minimum(
            nearest, np.linalg.norm(points - a - along * (b - a), axis=-1) - layout.wall_thickness / 2
        )
    return nearest


def wall_with_gap(x, width, y=0.0):
    """Two walls of the default thickness, across the whole arena."""
    return [(x, -5, x, y - width / 2 - 0.1), (x, y + width / 2 + 0.1, x, 5)]


def success_rate(config, act, starts=24):
    sim = Transport(config, starts)
    tick, playing, successes = sim.reset(0, held_out=True), np.ones(starts, bool), 0
    while playing.any():
        tick = sim.step(act(tick.observation, config), active=playing)
        successes += tick.terminated.sum()
        playing &= ~(tick.terminated | tick.truncated)
    return successes / starts


def distance_to_anything(layout, points: np.ndarray) -> np.ndarray:
    return np.minimum(distance_to_scenery(layout, points), ([9.9, 4.9] - np.abs(points)).min(axis=-1))
