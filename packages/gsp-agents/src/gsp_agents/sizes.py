"""The sizes of a robot's inputs and outputs."""

from dataclasses import dataclass

import torch

from gsp_agents import sensing
from gsp_agents.communication import Topology
from gsp_agents.config import ActorConfig
from gsp_agents.environment import Spec
from gsp_agents.parts import Parts, require_shape
from gsp_agents.targets import Target

ROBOT_STATE_SIZE = 4
FLOAT_BYTES = 4
PROBE_ROBOTS = 3


@dataclass(frozen=True)
class Sizes:
    streams: int
    heard: int
    """The predictor's inputs for one step."""
    steps: int
    """The length of the predictor's window."""
    predicted: int
    others: int
    """Other robots whose states are known."""
    inputs: int
    """What the learner sees: the observation, then the others' states, then the prediction."""
    received: int
    """Numbers that reach a robot from the others in a step."""

    @property
    def window(self) -> int:
        return self.heard * self.steps

    @classmethod
    def of(cls, config: ActorConfig, spec: Spec, parts: Parts) -> "Sizes":
        """Calls the custom parts on zeros, and raises ValueError if one gives the wrong shape."""
        readings = torch.zeros(PROBE_ROBOTS, spec.observation_size)
        if parts.observation:
            features = parts.observation(readings)
            observed = require_shape("observation", features, PROBE_ROBOTS, None, meaning="[robots, m]").shape[1]
        else:
            observed = spec.observation_size + (config.observation_scaling != "none") * sensing.ADDED_BY_SCALING
        heard = predicted = received = 0
        if config.gsp:
            if parts.message:
                require_shape("message", parts.message(readings), PROBE_ROBOTS, meaning="[robots]")
            predicted = Target(config, spec, parts).size
            topology = Topology.of(config, spec.robots)
            width = topology.width(predicted)
            heard, received = topology.senders.shape[1] * width, len(set(topology.senders[0]) - {0}) * width
        steps = config.gsp_sequence_length if config.recurrent or config.attention or parts.predictor else 1
        others = spec.robots - 1 if config.global_knowledge else 0
        known = others * ROBOT_STATE_SIZE
        return cls(spec.streams, heard, steps, predicted, others, observed + known + predicted, received + known)


def replay_bytes(config: ActorConfig, spec: Spec, parts: Parts) -> int:
    """The memory of an actor's full replay buffers, including each stream's pending n-step transitions."""
    sizes = Sizes.of(config, spec, parts)
    transition = 2 * sizes.inputs + (spec.action_size or 2) + 2 + spec.action_mask * (spec.action_count or 0)
    prediction = sizes.window * (2 if config.gsp_training == "ddpg" else 1) + sizes.predicted
    waiting = config.sequence_length if config.learning_scheme == "RDDPG" else config.n_step
    return (
        (config.mem_size + spec.streams * max(waiting, config.gsp_horizon)) * (transition + prediction) * FLOAT_BYTES
    )
