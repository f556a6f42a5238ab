"""From the states that an ARGoS simulator sends to the steps that the built-in one would have given."""

from collections.abc import Sequence

import numpy as np

from gsp_agents import Spec, Step
from gsp_agents.environment import Array
from swarm_sim import SensorMask
from swarm_sim.arena import TICK
from swarm_sim.tick import FIRST_RAY
from swarm_zmq import State

_YAW = 5


def step_of(
    spec: Spec, world_ids: Sequence[int], stretches: Sequence[Sequence[State]], masks: Sequence[SensorMask]
) -> Step:
    """A stretch is the state that the last actions answered and each one since, or an episode's first alone."""
    ticks = [stretch[1:] or stretch for stretch in stretches]
    counts = np.array([len(each) for each in ticks])
    ends = counts.cumsum()
    states = [state for each in ticks for state in each]
    observations = np.array([state.observations for state in states])
    rewards = np.array([state.rewards for state in states])
    alive = np.array([state.failures for state in states]) == 0
    if spec.transport:
        by_world = np.split(observations, ends[:-1])
        hidden = np.concatenate([mask.hides(seen) for mask, seen in zip(masks, by_world, strict=True)])
        readings = observations[..., FIRST_RAY:]
        readings *= alive[..., None] & ~hidden
        rewards -= readings.sum(axis=2)
    reward = np.add.reduceat(rewards * alive, ends - counts)
    reward[[len(stretch) == 1 for stretch in stretches]] = 0

    done = np.array([stretch[-1].episode_done for stretch in stretches])
    reached = done & np.array([stretch[-1].reached_goal for stretch in stretches])
    first_ticks, last_ticks = [stretch[:2] for stretch in stretches], [stretch[-2:] for stretch in stretches]
    before, after = (np.array([tick[side].poses[:, :2] for tick in last_ticks]) for side in (0, -1))
    was, payload = (np.array([tick[side].payload[[0, 1, _YAW]] for tick in last_ticks]) for side in (0, -1))
    payload[:, 2] = np.radians(payload[:, 2])
    return Step(
        world_ids=np.array(world_ids),
        observation=observations[ends - 1],
        reward=reward,
        alive=alive[ends - 1],
        terminated=reached,
        truncated=done & ~reached,
        interrupted=np.zeros(len(done), bool),
        success=reached,
        label=_turns(first_ticks),
        latest_label=_turns(last_ticks),
        robot_states=np.concatenate([after, (after - before) / TICK * alive[ends - 1, :, None]], axis=2),
        payload=payload,
        payload_velocity=(payload - was)[:, :2] / TICK,
    )


def _turns(stretches: Sequence[Sequence[State]]) -> Array:
    """The payload's turn over each, in radians, the short way round."""
    degrees = np.array([float(each[-1].payload[_YAW]) - float(each[0].payload[_YAW]) for each in stretches])
    turns: Array = np.radians((degrees + 180) % 360 - 180).astype(np.float32)
    return turns
