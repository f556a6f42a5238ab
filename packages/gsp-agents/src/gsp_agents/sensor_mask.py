"""`swarm_sim.SensorMask` in torch, so that an exported policy can take a robot's raw readings."""

import torch
from torch import Tensor

from gsp_agents.sensing import KHEPERA_SENSORS, PAYLOAD_DISTANCE, PROXIMITY, RADIANS, angles_from_payload

# The simulator is an optional package, so its constants are repeated here. A test compares the two masks.
_FOOT_BOT_SENSORS = 24
_ROBOT_RADIUS, _TEAM_MARGIN = 0.085, 0.135
_READING_SCALE, _READING_OFFSET = 0.0100527, 0.000163


def masked_readings(observation: Tensor, degrees: float, team_degrees: float, team_radius: float) -> Tensor:
    """Zeroes the readings of the payload and teammates. Any columns after the proximity readings are kept."""
    is_khepera = observation.shape[1] < PROXIMITY + _FOOT_BOT_SENSORS
    sensors = KHEPERA_SENSORS if is_khepera else _FOOT_BOT_SENSORS
    readings = observation[:, PROXIMITY : PROXIMITY + sensors]
    angle = angles_from_payload(observation, sensors)
    hidden = angle < (max(degrees, team_degrees) if is_khepera else degrees)
    if team_degrees > degrees and not is_khepera:
        own = observation[:, PAYLOAD_DISTANCE, None]
        length = _READING_SCALE / readings.clamp(min=1e-9) + (_ROBOT_RADIUS - _READING_OFFSET)
        end_squared = own.square() + length * (length - 2 * own * (angle * RADIANS).cos())
        among_team = end_squared < (own.clamp(min=team_radius) + _TEAM_MARGIN).square()
        hidden = hidden | ((angle < team_degrees) & among_team)
    kept = torch.where(hidden, 0, readings)
    return torch.cat([observation[:, :PROXIMITY], kept, observation[:, PROXIMITY + sensors :]], dim=1)
