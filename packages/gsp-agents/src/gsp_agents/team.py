"""Runs one shared policy for every robot of every world, with their memories and the messages between them."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from gsp_agents.actions import allowed_actions, in_task_units
from gsp_agents.communication import Radio, ring_neighbors, senders_of
from gsp_agents.compiled import Compiled, Results
from gsp_agents.environment import Array, Step, StepError, check_step
from gsp_agents.learners.stochastic_head import StochasticHead
from gsp_agents.policy import Policy
from gsp_agents.sizes import ROBOT_STATE_SIZE
from gsp_agents.stores.store import Choices
from gsp_agents.targets import Target

Ablation = Literal["zeroed", "truth"]


class Team:
    """Call it with a step to get the policy's actions, without exploration."""

    def __init__(
        self, policy: Policy, worlds: int, rng: np.random.Generator, ablation: Ablation | None = None
    ) -> None:
        config, sizes, spec, parts = policy.config, policy.sizes, policy.spec, policy.parts
        if ablation and not (config.gsp and ablation in ("zeroed", "truth")):
            raise ValueError(f"ablation is zeroed or truth, and needs gsp; got {ablation!r}")
        self.policy, self._rng, self._ablation = policy, rng, ablation
        self.target = Target(config, spec, parts) if config.gsp else None
        senders, others = senders_of(config, spec.robots), ring_neighbors(spec.robots, np.arange(1, sizes.others + 1))
        self._messages = Radio(config, senders, worlds, sizes.message, pools=config.pools_messages)
        self._knowledge = Radio(
            config, others, worlds, config.global_knowledge * ROBOT_STATE_SIZE, pools=config.pooling
        )
        self._kinds = np.eye(len(spec.kinds), dtype=np.float32)[list(spec.kind_of)] if spec.kinds else None
        self.states = np.zeros((worlds, spec.robots, policy.state_size), np.float32)
        self.predictions = np.zeros((worlds, spec.robots, sizes.predicted), np.float32)
        """Each robot's latest prediction, normalised to [-1, 1]."""
        # A custom part may branch on its values, so torch runs it.
        device = next(policy.parameters()).device
        compiles, is_custom = (
            config.compile and device.type == "cpu",
            parts.observation or parts.predictor or parts.learner,
        )
        self._speak = Compiled(self._message, device, enabled=compiles and not parts.message)
        self._decide = Compiled(self._decision, device, enabled=compiles and not is_custom)

    def arrays(self) -> dict[str, Array]:
        """The arrays, not copies, that hold the state of the episodes under way. Checkpoints use these keys."""
        arrays: dict[str, Array] = {"states": self.states, "predictions": self.predictions}
        for name, radio in (("messages", self._messages), ("knowledge", self._knowledge)):
            arrays |= {f"{name}_on_air": radio.in_flight, f"{name}_last_heard": radio.last_received}
        return arrays

    def __call__(self, step: Step) -> Array:
        return in_task_units(self.choose(step).action, self.policy.spec)

    def choose(self, step: Step, *, sample: bool = False) -> Choices:
        """With `sample`, the head draws its actions."""
        policy, ids, shape = self.policy, step.world_ids, step.alive.shape
        check_step(step, policy.spec, len(self.states))
        observation, states = np.asarray(step.observation, np.float32), self.states[ids]
        heard, others = self._hear(step, observation)
        override = self._override(step)
        allowed, noise = allowed_actions(step, policy.spec), None
        if sample and isinstance(policy.head, StochasticHead):
            noise = policy.head.distribution.noise(self._rng, step.alive.size).reshape(*shape, -1)
        kinds = None if self._kinds is None else np.tile(self._kinds, (len(ids), 1, 1))
        decided = self._for_each_robot(
            self._decide, observation, heard, others, states, override, allowed, kinds, noise, sample
        )
        choices = Choices(**decided, allowed=allowed, memory=states[..., policy.sizes.window :])
        if policy.parts.observation and not np.isfinite(choices.inputs[step.working]).all():
            raise StepError("Your observation gave NaN or an infinity.")
        for name, values in (
            ("prediction", choices.prediction),
            ("action", choices.action),
            ("action", choices.log_prob),
        ):
            if not (values is None or np.isfinite(values).all() or np.isfinite(values[step.working]).all()):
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

    def _override(self, step: Step) -> Array | None:
        """What the learner gets in the prediction's place."""
        if self.target and self._ablation:
            return self.target.latest(step) * (self._ablation == "truth")
        if self.target and self.policy.config.gsp_placebo:
            return self._rng.uniform(-1, 1, (*step.alive.shape, self.target.size))
        return None

    def _hear(self, step: Step, observation: Array) -> tuple[Array, Array]:
        """The messages that reach each robot, and the others' states under global knowledge."""
        config, ids, shape = self.policy.config, step.world_ids, step.alive.shape
        heard, others = np.zeros((*shape, 0), np.float32), np.zeros((*shape, 0, ROBOT_STATE_SIZE), np.float32)
        if step.team_sizes is not None and config.depends_on_team_size:
            raise StepError("teams of several sizes need pooling, or else neighbors")
        if self.policy.sizes.message:
            outgoing = self._for_each_robot(self._speak, observation, self.predictions[ids])["message"]
            outgoing = np.where(step.alive[..., None], outgoing, self._messages.silence)
            rings = step.team_sizes if config.neighbors else None
            heard = self._messages.transmit(ids, outgoing, self._rng, rings).reshape(*shape, -1)
        if self.policy.sizes.others:
            assert step.robot_states is not None
            known = np.where(step.alive[..., None], step.robot_states, np.nan) if config.pooling else step.robot_states
            others = self._knowledge.transmit(ids, known, self._rng)
        return heard, others

    def _for_each_robot(self, function: Compiled, observation: Array, *more: Array | bool | None) -> dict[str, Array]:
        """Calls it with a row for each robot. Arrays, here and in the result, are [worlds, robots, ...]."""
        (worlds, robots), arguments = observation.shape[:2], (observation, *more)
        # Each number of rows is compiled anew, so there are only a few.
        padded = min(1 << (worlds - 1).bit_length(), len(self.states)) if function.enabled else worlds

        def rows(array: Array) -> Array:
            array = array if padded == worlds else array[np.arange(padded) % worlds]
            return array.reshape(padded * robots, *array.shape[2:]).astype(
                bool if array.dtype == bool else np.float32, copy=False
            )

        results = function(*(rows(each) if isinstance(each, np.ndarray) else each for each in arguments))
        arrays = {name: tensor.cpu().numpy() for name, tensor in results.items()}
        return {name: array.reshape(padded, robots, *array.shape[1:])[:worlds] for name, array in arrays.items()}

    @torch.no_grad()
    def _message(self, observation: Tensor, last_prediction: Tensor) -> Results:
        return {"message": self.policy.outgoing(observation, self.policy.reported(last_prediction))}

    @torch.no_grad()
    def _decision(self, *arguments: Tensor | bool | None) -> Results:
        return {name: value for name, value in self.policy(*arguments)._asdict().items() if value is not None}
