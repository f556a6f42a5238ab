"""A transport robot's scaled observation and its message, from its raw readings. Tensors are [robots, ...]."""

import math

import torch
from torch import Tensor

GOAL_DISTANCE, GOAL_BEARING, LEFT, RIGHT, PAYLOAD_DISTANCE, PAYLOAD_BEARING, PAYLOAD_TO_GOAL, PROXIMITY = range(8)
# Each of the two bearings becomes a sine and a cosine.
ADDED_BY_SCALING = 2

RADIANS = math.pi / 180
_TOP_WHEEL_SPEED = 10.0
_ARENA_HALF_WIDTH = 10.0
_READING_AT_FULL_RANGE = 0.01
KHEPERA_SENSORS = 8
FULL_PULL, _MOST_PULLS = 15.0, 3.0


def knows_goal(observation: Tensor) -> Tensor:
    """[robots]: 1, or 0 for a robot that reads 0 in all three of the goal's entries."""
    size = observation[:, GOAL_DISTANCE] + observation[:, GOAL_BEARING].abs() + observation[:, PAYLOAD_TO_GOAL]
    return (size > 0).float()


def scaled(observation: Tensor, proximity_end: int | None = None) -> Tensor:
    """`proximity_end` is that of the `Spec`. An unknown bearing has 0 for both its sine and its cosine."""
    bearings = _columns(observation, GOAL_BEARING, PAYLOAD_BEARING) * RADIANS
    distances = _columns(observation, GOAL_DISTANCE, PAYLOAD_DISTANCE, PAYLOAD_TO_GOAL) / _ARENA_HALF_WIDTH
    left, right = observation[:, LEFT, None], observation[:, RIGHT, None]
    forward, turning = (left + right) / (2 * _TOP_WHEEL_SPEED), (right - left) * (2 / _TOP_WHEEL_SPEED)
    # A reading is inversely proportional to distance, so it stays tiny until contact. This is linear in distance.
    closeness = 1 - _READING_AT_FULL_RANGE / observation[:, PROXIMITY:proximity_end].clamp(min=_READING_AT_FULL_RANGE)
    cosines = bearings.cos()
    goal_cosine = cosines[:, :1] * knows_goal(observation)[:, None]
    features = [distances, bearings.sin(), goal_cosine, cosines[:, 1:], forward, turning, closeness]
    if proximity_end is not None:
        # A collision gives a short peak of many times the pull.
        features.append((observation[:, proximity_end:] / FULL_PULL).clamp(-_MOST_PULLS, _MOST_PULLS))
    return torch.cat(features, dim=1)


def _columns(observation: Tensor, *indices: int) -> Tensor:
    return torch.stack([observation[:, index] for index in indices], dim=1)


def scaled_robot_states(states: Tensor) -> Tensor:
    """[robots, others, (x, y, vx, vy)], in metres and metres a second."""
    return torch.cat([states[..., :2] / _ARENA_HALF_WIDTH, states[..., 2:] * (100 / _TOP_WHEEL_SPEED)], dim=-1)


def angles_from_payload(observation: Tensor, sensors: int) -> Tensor:
    """[robots, sensors]: the degrees between each proximity sensor's ray and the payload's bearing."""
    # A Khepera IV's first sensor looks straight ahead. A foot-bot's looks half a spacing to the left.
    first = 0.0 if sensors == KHEPERA_SENSORS else 0.5
    angles = (torch.arange(float(sensors), device=observation.device) + first) * (360 / sensors)
    return ((angles - observation[:, PAYLOAD_BEARING, None] + 540) % 360 - 180).abs()


def facing_payload(observation: Tensor, masked_degrees: float, proximity_end: int | None = None) -> Tensor:
    """[robots, sensors]: the proximity sensors that are masked, as they would see only the payload."""
    return angles_from_payload(observation, (proximity_end or observation.shape[1]) - PROXIMITY) < masked_degrees


def proximity_message(observation: Tensor, masked_degrees: float, proximity_end: int | None = None) -> Tensor:
    """The sum of the readings over the number of sensors that face the payload, which read 0."""
    facing = facing_payload(observation, masked_degrees, proximity_end).float().sum(dim=1)
    return observation[:, PROXIMITY:proximity_end].sum(dim=1) / facing.clamp(min=1)


def drive_message(observation: Tensor) -> Tensor:
    """How fast the wheels drive the robot anticlockwise around the payload, as a share of top speed."""
    speed = (observation[:, LEFT] + observation[:, RIGHT]) / (2 * _TOP_WHEEL_SPEED)
    return speed * (observation[:, PAYLOAD_BEARING] * RADIANS).sin()
