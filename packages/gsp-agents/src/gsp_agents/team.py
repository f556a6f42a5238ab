"""Runs one shared policy for every robot of every world, with their memories and the messages between them."""

from typing import Literal, NamedTuple

import numpy as np
import torch

from gsp_agents.actions import allowed_actions, in_task_units
from gsp_agents.communication import Radio, Topology, ring_neighbors
from gsp_agents.environment import Array, Step, StepError, check_step
from gsp_agents.policy import Policy
from gsp_agents.sizes import ROBOT_STATE_SIZE
from gsp_agents.targets import Target

Ablation = Literal["zeroed", "truth"]


class Choices(NamedTuple):
    """A `Decision` for each robot, as [worlds, robots, ...]."""

    action: Array
    prediction: Array
    state: Array
    inputs: Array
    allowed: Array | None = None
    """[worlds, robots, actions], in a task with action masks."""


class Team:
    """Call it with a step to get the policy's actions, without exploration."""

    def __init__(
        self, policy: Policy, worlds: int, rng: np.random.Generator, ablation: Ablation | None = None
    ) -> None:
        config, sizes, robots = policy.config, policy.sizes, policy.spec.robots
        if ablation and not (config.gsp and ablation in ("zeroed", "truth")):
            raise ValueError(f"ablation is zeroed or truth, and needs gsp; got {ablation!r}")
        self.policy, self._rng, self._ablation = policy, rng, ablation
        self.target = Target(config, policy.spec, policy.parts) if config.gsp else None
        self._device = next(policy.parameters()).device
        self._topology = topology = Topology.of(config, robots)
        others = ring_neighbors(robots, np.arange(1, sizes.others + 1))
        self._messages = Radio(config, topology.senders, worlds, config.gsp * topology.width(sizes.predicted))
        self._knowledge = Radio(config, others, worlds, config.global_knowledge * ROBOT_STATE_SIZE)
        self.states = np.zeros((worlds, robots, policy.state_size), np.float32)
        self.predictions = np.zeros((worlds, robots, sizes.predicted), np.float32)
        """Each robot's latest prediction, normalised to [-1, 1]."""

    def arrays(self) -> dict[str, Array]:
        """The arrays, not copies, that hold the state of the episodes under way. Checkpoints use these keys."""
        arrays: dict[str, Array] = {"states": self.states, "predictions": self.predictions}
        for name, radio in (("messages", self._messages), ("knowledge", self._knowledge)):
            arrays |= {f"{name}_on_air": radio.in_flight, f"{name}_last_heard": radio.last_received}
        return arrays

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
            outgoing = np.where(step.alive[..., None], self._topology.outgoing(messages, predictions), 0)
            heard = self._messages.transmit(ids, outgoing, self._rng).reshape(*shape, policy.sizes.heard)
        others = np.zeros((*shape, 0, ROBOT_STATE_SIZE), np.float32)
        if policy.sizes.others:
            assert step.robot_states is not None
            others = self._knowledge.transmit(ids, step.robot_states, self._rng)

        inputs = [heard, others, self.states[ids]]
        if self._ablation and self.target:
            inputs.append(self.target.latest(step) * (self._ablation == "truth"))
        allowed = allowed_actions(step, policy.spec)
        mask = None if allowed is None else self._rows(allowed) != 0
        decision = policy(observation, *map(self._rows, inputs), action_mask=mask)
        if policy.parts.observation and not decision.inputs[step.working.ravel()].isfinite().all():
            raise StepError("Your observation gave NaN or an infinity.")
        action, prediction, state, learner_inputs = (
            part.cpu().numpy().reshape(shape + part.shape[1:]) for part in decision
        )
        choices = Choices(action, prediction, state, learner_inputs, allowed)
        for name, values in (("prediction", prediction), ("action", action)):
            if not (np.isfinite(values).all() or np.isfinite(values[step.working]).all()):
                raise FloatingPointError(f"the {name}s are no longer finite")
        self.states[ids], self.predictions[ids] = choices.state, choices.prediction
        if step.retired is not None and policy.state_size:
            # A robot that joins later begins with an empty memory, as its sequences in replay do.
            rows, absent = np.nonzero(~step.acting)
            self.states[ids[rows], absent], self.predictions[ids[rows], absent] = 0, 0
        if len(ended := ids[step.ended]):
            self.states[ended], self.predictions[ended] = 0, 0
            self._messages.reset(ended)
            self._knowledge.reset(ended)
        return choices

    def _rows(self, array: Array) -> torch.Tensor:
        # A copy, as a simulator's arrays may be read-only views of its frames.
        worlds, robots, *rest = array.shape
        return torch.from_numpy(np.array(array, np.float32).reshape(worlds * robots, *rest)).to(self._device)
