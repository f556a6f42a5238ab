"""Converts the states that an ARGoS simulator sends into the steps that the built-in simulator would give."""

from collections.abc import Sequence

import numpy as np

from gsp_agents.environment import Array, Spec, Step
from swarm_sim import FIRST_RAY, TICK, SensorMask
from swarm_zmq import State

_YAW = 5


def step_from_states(
    spec: Spec, world_ids: Sequence[int], sequences: Sequence[Sequence[State]], masks: Sequence[SensorMask]
) -> Step:
    """Each world's sequence is the state last acted on and every state since, or only an episode's first state."""
    ticks = [sequence[1:] or sequence for sequence in sequences]
    counts = np.array([len(each) for each in ticks])
    ends = counts.cumsum()
    states = [state for each in ticks for state in each]
    observations = np.array([state.observations for state in states])
    rewards = np.array([state.rewards for state in states])
    alive = np.array([state.failures for state in states]) == 0
    if spec.transport:
        by_world = np.split(observations, ends[:-1])
        hidden = np.concatenate([mask.hides(obs) for mask, obs in zip(masks, by_world, strict=True)])
        readings = observations[..., FIRST_RAY:]
        readings *= alive[..., None] & ~hidden
        rewards -= readings.sum(axis=2)
    reward = np.add.reduceat(rewards * alive, ends - counts)
    reward[[len(sequence) == 1 for sequence in sequences]] = 0

    done = np.array([sequence[-1].episode_done for sequence in sequences])
    reached = done & np.array([sequence[-1].reached_goal for sequence in sequences])
    first_ticks, last_ticks = [sequence[:2] for sequence in sequences], [sequence[-2:] for sequence in sequences]
    before, after = (np.array([tick[side].poses[:, :2] for tick in last_ticks]) for side in (0, -1))
    payload_before, payload = (np.array([tick[side].payload[[0, 1, _YAW]] for tick in last_ticks]) for side in (0, -1))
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
        payload_velocity=(payload - payload_before)[:, :2] / TICK,
    )


def _turns(sequences: Sequence[Sequence[State]]) -> Array:
    """The payload's change of yaw over each sequence, in radians within [-pi, pi)."""
    degrees = np.array([float(each[-1].payload[_YAW]) - float(each[0].payload[_YAW]) for each in sequences])
    turns: Array = np.radians((degrees + 180) % 360 - 180).astype(np.float32)
    return turns
