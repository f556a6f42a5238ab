"""Replays runs recorded in ARGoS through the built-in simulator, and prints how far the two drift apart.

    python benchmarks/swarm_argos_replay.py FOLDER [--episodes open:1 sixteen:0 ...]

Each .npz file in FOLDER has a row a tick: `episode`, and the protocol's frames `observation`, `poses`, `payload`,
`failed`, `obstacles` and `gate`. The replay is open loop: it is given the first pose and then only the wheel speeds.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from swarm_sim import FIRST_RAY, GATE_THICKNESS, SensorMask, Transport, TransportConfig

Recording = dict[str, NDArray[Any]]
WHEELS, YAW = slice(2, 4), 5
RECORDED_HALF_HEIGHT = 5.0  # The gate's walls are measured from the middle of the arena's own.
STEP_TICKS = 20


class Errors(NamedTuple):
    argos_turn: float
    our_turn: float
    final_turn: float
    """Degrees, as are the two turns."""
    step_turn: float
    """The root mean square error of the turn over `STEP_TICKS` ticks, in degrees."""
    mean_position: float
    final_position: float
    proximity_ratio: float
    """Our masked readings over ARGoS's, each summed over the episode."""


def episodes(folder: Path) -> Iterator[tuple[str, Recording]]:
    """Each episode from the tick on which the robots have gripped and stopped. ARGoS ignores earlier actions."""
    for path in sorted(folder.glob("*.npz")):
        frames = dict(np.load(path))
        for episode in np.unique(frames["episode"]):
            rows = np.flatnonzero(frames["episode"] == episode)[:-1]  # The last row repeats the pose before it.
            stopped = ~frames["observation"][rows, :, WHEELS].any(axis=(1, 2))
            yield f"{path.stem}:{episode}", {name: frame[rows[stopped.argmax() :]] for name, frame in frames.items()}


def start(run: Recording) -> Transport:
    robots, obstacles, gate = run["poses"].shape[1], run["obstacles"][0], run["gate"][0]
    config = TransportConfig(
        num_robots=robots, num_obstacles=len(obstacles), use_gate=bool(gate.size), min_max_action=20, max_ticks=10**6
    )
    walls = None
    if gate.size:
        (x0, x1), top = gate[0] + np.array([-0.5, 0.5]) * GATE_THICKNESS, RECORDED_HALF_HEIGHT
        walls = [(x0, -top, x1, gate[1] - top), (x0, top - gate[3], x1, top)]
    # The simulator puts robot i at the payload's yaw + 2 pi i / R.
    arms = (run["poses"][0, :, :2] - run["payload"][0, :2]) @ np.array([1, 1j])
    yaw = np.angle((arms * np.exp(-1j * math.tau * np.arange(robots) / robots)).sum())
    failed = run["failed"].astype(bool)
    simulator = Transport(config, 1, continuous=True)
    simulator.reset(0)
    simulator.place(
        0,
        payload=(*run["payload"][0, :2], yaw),
        headings=np.radians(run["poses"][0, :, YAW]),
        obstacles=obstacles,
        gate_walls=walls,
        fail_ticks=np.where(failed.any(axis=0), failed.argmax(axis=0), -1),
    )
    return simulator


def replay(run: Recording) -> Errors:
    simulator = start(run)
    # The wheel speeds that the robots report show what each one was sent, whatever order the actions went in.
    increments = np.diff(run["observation"][:, :, WHEELS].astype(np.float64), axis=0)
    ticks = []
    for increment in increments:
        ticks.append(simulator.step(increment[None]))
        if ticks[-1].terminated[0]:
            break
    recorded = {name: frame[: len(ticks) + 1] for name, frame in run.items()}
    ours = np.degrees(np.cumsum([0.0] + [float(tick.last_turn[0]) for tick in ticks]))
    theirs = np.unwrap(recorded["payload"][:, YAW], period=360) - recorded["payload"][0, YAW]
    apart = np.linalg.norm([tick.payload[0, :2] for tick in ticks] - recorded["payload"][1:, :2], axis=1)
    seen = recorded["observation"][1:]
    counted = ~SensorMask.of(simulator.config).hides(seen) & (recorded["failed"][1:, :, None] == 0)
    their_sum = float((seen[..., FIRST_RAY:] * counted).sum())
    our_sum = sum(float(tick.observation[..., FIRST_RAY:].sum()) for tick in ticks)
    return Errors(
        argos_turn=theirs[-1],
        our_turn=ours[-1],
        final_turn=abs(ours[-1] - theirs[-1]),
        step_turn=math.sqrt(np.mean(np.diff((ours - theirs)[::STEP_TICKS]) ** 2)),
        mean_position=apart.mean(),
        final_position=apart[-1],
        proximity_ratio=our_sum / their_sum if their_sum else math.nan,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Replay ARGoS recordings through the built-in simulator.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--episodes", nargs="+", metavar="FILE:EPISODE", help="replay only these")
    args = parser.parse_args()
    rows = {name: replay(run) for name, run in episodes(args.folder) if not args.episodes or name in args.episodes}
    if not rows:
        parser.error(f"{args.folder} has no such recordings")
    print(f"{'episode':12}" + "".join(f"{field:>16}" for field in Errors._fields))
    for name, row in rows.items():
        print(f"{name:12}" + "".join(f"{value:16.3f}" for value in row))
    print(f"{'mean':44}" + "".join(f"{value:16.3f}" for value in np.mean(list(rows.values()), axis=0)[2:-1]))


if __name__ == "__main__":
    main()
