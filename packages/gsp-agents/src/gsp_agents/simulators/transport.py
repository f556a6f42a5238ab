"""What the simulators of the payload transport task have in common."""

import numpy as np

from gsp_agents.environment import Array, Spec, Step
from gsp_agents.simulators.registry import Simulator
from swarm_sim import MIN_TICKS_TO_GOAL, OBSERVATION_SIZE, SensorMask, Tick, TransportConfig


class TransportSimulator(Simulator, TransportConfig):
    is_transport = True

    @property
    def ticks_per_step(self) -> int:
        return self.action_repeat

    def warnings(self) -> list[str]:
        if self.max_ticks < MIN_TICKS_TO_GOAL and not self.decides_scenario:
            return [f"No episode can reach the goal, as max_ticks is under {MIN_TICKS_TO_GOAL}."]
        return []


def transport_spec(config: TransportConfig, worlds: int, *, continuous: bool) -> Spec:
    bounds = (config.min_max_action,) * 2 if continuous else ()
    return Spec(
        worlds=worlds,
        robots=config.num_robots,
        observation_size=OBSERVATION_SIZE,
        action_count=None if continuous else config.options_per_action**2,
        action_low=tuple(-bound for bound in bounds),
        action_high=bounds,
        transport=True,
        masked_degrees=SensorMask.of(config).degrees,
    )


def step_from_tick(world_ids: Array, tick: Tick, team_sizes: Array | None = None) -> Step:
    return Step(
        world_ids=world_ids,
        observation=tick.observation,
        reward=tick.reward,
        alive=tick.alive,
        terminated=tick.terminated,
        truncated=tick.truncated,
        interrupted=np.zeros(len(world_ids), bool),
        success=tick.terminated,
        label=tick.first_turn,
        latest_label=tick.last_turn,
        robot_states=tick.robot_states,
        payload=tick.payload,
        payload_velocity=tick.payload_velocity,
        team_sizes=team_sizes,
    )
