"""What a robot says, from its raw readings. Tensors are [robots, ...].

Vectors are in the robot's radial frame: from the payload's centre toward the robot, and anticlockwise past it. A
listener knows how far around the ring a sender is, and so how that frame lies to its own.
"""

import torch
from torch import Tensor

from gsp_agents import sensing
from gsp_agents.config import GspConfig
from gsp_agents.environment import Spec
from gsp_agents.parts import Parts, require_shape

_STEPS_OF_A_BYTE = 127


def message_of(config: GspConfig, spec: Spec, parts: Parts, observation: Tensor) -> Tensor:
    """[robots, k]"""
    if parts.message:
        own = parts.message(observation.clone())
        return own[:, None] if own.ndim == 1 else own
    match config.gsp_message:
        case "proximity":
            return sensing.proximity_message(observation, spec.masked_degrees, spec.proximity_end)[:, None]
        case "drive":
            return sensing.drive_message(observation)[:, None]
        case "goal":
            return _goal_direction(observation)
        case "force":
            return _radial(observation[:, spec.proximity_end :] / sensing.FULL_PULL, observation).clamp(-1, 1)
    return observation[:, :0]


def message_size(config: GspConfig, parts: Parts, readings: Tensor) -> int:
    """Tries a custom message on these readings, and raises ValueError if it gives the wrong shape."""
    if not parts.message:
        return {"goal": 2, "force": 2, "none": 0}.get(config.gsp_message, 1)
    own = parts.message(readings.clone())
    shape = (len(readings), None) if getattr(own, "ndim", 1) == 2 else (len(readings),)
    return require_shape("message", own, *shape, meaning="[robots] or [robots, k]")[0].numel()


def in_bytes(values: Tensor) -> Tensor:
    """Rounded to what a signed byte holds, from -1 to 1."""
    return (values.clamp(-1, 1) * _STEPS_OF_A_BYTE).round() / _STEPS_OF_A_BYTE


def _goal_direction(observation: Tensor) -> Tensor:
    """From the payload's centre, or zeros for a robot that does not know the goal."""
    goal, payload = (
        _unit(observation[:, bearing]) * observation[:, distance, None]
        for distance, bearing in (
            (sensing.GOAL_DISTANCE, sensing.GOAL_BEARING),
            (sensing.PAYLOAD_DISTANCE, sensing.PAYLOAD_BEARING),
        )
    )
    way = _radial(goal - payload, observation)
    return way * (sensing.knows_goal(observation) / way.square().sum(dim=1).sqrt().clamp(min=1e-6))[:, None]


def _unit(degrees: Tensor) -> Tensor:
    return torch.stack([(degrees * sensing.RADIANS).cos(), (degrees * sensing.RADIANS).sin()], dim=1)


def _radial(vector: Tensor, observation: Tensor) -> Tensor:
    """From the frame of the robot's heading."""
    (x, y), (cos, sin) = vector.unbind(1), (-_unit(observation[:, sensing.PAYLOAD_BEARING])).unbind(1)
    return torch.stack([x * cos + y * sin, y * cos - x * sin], dim=1)
