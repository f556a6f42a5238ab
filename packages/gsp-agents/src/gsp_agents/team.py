"""One policy run by every robot of every world: their memories, and the messages between them."""

from typing import NamedTuple

import numpy as np
import torch

from gsp_agents.environment import Array, Spec, Step
from gsp_agents.fit import check_step
from gsp_agents.hearing import Hearing, around_the_ring
from gsp_agents.policy import ROBOT_STATE_SIZE, Policy


class Choices(NamedTuple):
    """A `Decision` for each robot, as [worlds, robots, ...]."""

    action: Array
    prediction: Array
    state: Array
    inputs: Array


class Team:
    """Call it with a step to get the policy's actions, without exploration."""

    def __init__(self, policy: Policy, worlds: int) -> None:
        self.policy = policy
        robots = policy.spec.robots
        self._device = next(policy.parameters()).device
        self._hearing = Hearing.of(policy.config, robots)
        self._others = around_the_ring(robots, np.arange(1, robots))
        self.states = np.zeros((worlds, robots, policy.state_size), np.float32)
        self.predictions = np.zeros((worlds, robots), np.float32)
        """Each robot's latest prediction, as a share of its bound."""

    def __call__(self, step: Step) -> Array:
        return in_task_units(self.choose(step).action, self.policy.spec)

    @torch.inference_mode()
    def choose(self, step: Step) -> Choices:
        policy, ids, shape = self.policy, step.world_ids, step.alive.shape
        check_step(step, policy.spec, len(self.states))
        observation = self._rows(step.observation)
        heard = np.zeros((*shape, 0), np.float32)
        if policy.sizes.heard:
            messages = policy.message(observation).cpu().numpy().reshape(shape)
            predictions = self.predictions[ids] * policy.config.gsp_min_max_action
            heard = self._hearing.deliver(np.where(step.alive, messages, 0), np.where(step.alive, predictions, 0))
        others = np.zeros((*shape, 0, ROBOT_STATE_SIZE), np.float32)
        if policy.sizes.others:
            assert step.robot_states is not None
            others = step.robot_states[:, self._others]

        decision = policy(observation, self._rows(heard), self._rows(others), self._rows(self.states[ids]))
        choices = Choices(*(part.unflatten(0, shape).cpu().numpy() for part in decision))
        for name in ("prediction", "action"):
            if not np.isfinite(getattr(choices, name)[step.working]).all():
                raise FloatingPointError(f"the {name}s are no longer finite")
        self.states[ids], self.predictions[ids] = choices.state, choices.prediction[..., 0]
        over = ids[step.ended]
        self.states[over], self.predictions[over] = 0, 0
        return choices

    def _rows(self, array: Array) -> torch.Tensor:
        # A copy, as a simulator's arrays may be read-only views of its frames.
        return torch.from_numpy(np.array(array, np.float32)).flatten(0, 1).to(self._device)


def in_task_units(action: Array, spec: Spec) -> Array:
    if spec.action_count:
        return action
    low, high = np.array(spec.action_low, np.float32), np.array(spec.action_high, np.float32)
    scaled: Array = (high + low) / 2 + action * ((high - low) / 2)
    return scaled.clip(low, high)
