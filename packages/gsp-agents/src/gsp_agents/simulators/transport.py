"""What the simulators of the payload transport task have in common."""

from dataclasses import astuple

import numpy as np

from gsp_agents.environment import Array, Spec, Step
from gsp_agents.simulators.registry import Simulator
from gsp_agents.simulators.team_sizes import scenarios
from swarm_sim import SensorMask, Tick, TransportConfig, min_ticks_to_goal


class TransportSimulator(Simulator, TransportConfig):
    is_transport = True

    @property
    def ticks_per_step(self) -> int:
        return self.action_repeat

    def warnings(self) -> list[str]:
        fewest = min(map(min_ticks_to_goal, scenarios(self)))
        if self.max_ticks < fewest and not self.decides_scenario:
            return [f"No episode can reach the goal, as max_ticks is under {fewest}."]
        return []


def transport_spec(config: TransportConfig, worlds: int, *, continuous: bool) -> Spec:
    bounds = (config.min_max_action,) * 2 if continuous else ()
    mask = SensorMask.of(config)
    return Spec(
        worlds=worlds,
        robots=config.num_robots,
        observation_size=config.observation_size,
        action_count=None if continuous else config.options_per_action**2,
        action_low=tuple(-bound for bound in bounds),
        action_high=bounds,
        transport=True,
        masked_degrees=mask.degrees,
        proximity_end=mask.proximity_end,
        sensor_mask=astuple(mask)[:3],
    )


def step_from_tick(world_ids: Array, tick: Tick, team_sizes: Array | None = None, *, forces: bool = False) -> Step:
    """`forces` is whether the simulator measures them."""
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
        headings=tick.headings,
        goal=tick.goal,
        net_force=tick.net_force if forces else None,
        team_sizes=team_sizes,
    )
