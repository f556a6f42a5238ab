"""The sizes of a robot's inputs and outputs."""

from dataclasses import dataclass

import torch

from gsp_agents import pooling, sensing
from gsp_agents.communication import senders_of
from gsp_agents.config import ActorConfig
from gsp_agents.environment import Spec
from gsp_agents.joint_state import joint_state_size
from gsp_agents.messages import message_size
from gsp_agents.parts import Parts, require_shape
from gsp_agents.targets import Target

ROBOT_STATE_SIZE = 4
FLOAT_BYTES = 4
PROBE_ROBOTS = 3
# In floats: a transition's reward and discount, its link to the step before, and its share of the tree of priorities.
_OUTCOME, _LINK, _PRIORITY = 2, 2, 3
_ROLLOUT_SCALARS = 5


@dataclass(frozen=True)
class Sizes:
    streams: int
    message: int
    """The numbers that a robot sends."""
    senders: int
    """The robots whose messages each one receives, with itself."""
    heard: int
    """The predictor's inputs for one step."""
    steps: int
    """The length of the predictor's window."""
    predicted: int
    others: int
    """Other robots whose states are known."""
    inputs: int
    """What the learner sees: any kind, the observation, the others' states, raw messages, then the prediction."""
    stored: int
    """What it keeps of that. To train the predictor end to end, the window takes the prediction's place."""
    received: int
    """Bytes that reach a robot from the others in a step."""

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
        predicted = Target(config, spec, parts).size if config.gsp else 0
        width = senders = summary = received = 0
        if config.sends_messages:
            width = message_size(config, parts, readings) + config.shares_predictions * predicted
            speakers = senders_of(config, spec.robots)[0]
            senders, received = len(speakers), len(set(speakers) - {0}) * width * config.message_bits // 8
            statistics = pooling.RING_STATISTICS if config.broadcast else pooling.STATISTICS
            summary = width * (statistics if config.pools_messages else senders)
        heard = config.gsp * (summary + config.gsp_observation * observed)
        if not (heard if config.gsp else summary) and config.sends_messages:
            way = "Set gsp_observation, or choose a message." if config.gsp else "Choose a message."
            raise ValueError(f"gsp_message: with none, there is nothing to learn from. {way}")
        steps = config.gsp_sequence_length if config.recurrent or config.attention or parts.predictor else 1
        others = spec.robots - 1 if config.global_knowledge else 0
        known = (pooling.STATISTICS if config.pooling and others else others) * ROBOT_STATE_SIZE
        inputs = len(spec.kinds) + observed + known + config.raw_messages * summary + predicted
        stored = inputs - predicted + heard * steps if config.gsp and config.gsp_end_to_end else inputs
        received += others * ROBOT_STATE_SIZE * FLOAT_BYTES
        return cls(spec.streams, width, senders, heard, steps, predicted, others, inputs, stored, received)


def replay_bytes(config: ActorConfig, spec: Spec, parts: Parts) -> int:
    """An upper bound on the memory of an actor's full buffers, with the steps that are waiting to enter them."""
    sizes = Sizes.of(config, spec, parts)
    count_floats = _rollout_floats if config.scheme.is_on_policy else _replay_floats
    window, predicted = sizes.window, sizes.predicted
    row = 2 * window + predicted + _OUTCOME if config.gsp_training == "ddpg" else window + predicted
    labels = config.mem_size * row + spec.streams * (config.gsp_horizon + 1) * 2 * (window + predicted)
    return (count_floats(config, spec, sizes.stored) + config.gsp * labels) * FLOAT_BYTES


def _replay_floats(config: ActorConfig, spec: Spec, inputs: int) -> int:
    scheme, mask, action = config.scheme, spec.mask_size, spec.action_size or 1
    waiting = config.sequence_length if scheme.storage == "sequences" else config.n_step
    overhead = _OUTCOME + _LINK * (scheme.storage == "sequences") + _PRIORITY * (config.priority_exponent > 0)
    if scheme.storage == "teams":
        row = 2 * (spec.robots * (inputs + 1 + mask) + joint_state_size(spec)) + spec.robots * action + overhead
        return (-(-config.mem_size // spec.robots) + spec.worlds * waiting) * row
    masks = 3 if scheme.exploration == "sampling" else 1  # A policy that samples has one in each observation too.
    return (config.mem_size + spec.streams * waiting) * (2 * inputs + masks * mask + action + overhead)


def _rollout_floats(config: ActorConfig, spec: Spec, inputs: int) -> int:
    memory = config.use_lstm * 2 * config.recurrent_num_layers * config.recurrent_hidden_size
    robot = inputs + memory + (spec.action_size or 1) + spec.mask_size + _ROLLOUT_SCALARS
    world = spec.robots * robot + config.scheme.is_centralised * joint_state_size(spec) + 1
    # An update holds two more copies of the rollout, and values all of its steps in one pass of the critic.
    activations = 3 * max(config.widths) + config.use_lstm * (config.recurrent_embedding_size + 4 * memory)
    return spec.worlds * (config.rollout_length + 2) * (3 * world + spec.robots * activations)
