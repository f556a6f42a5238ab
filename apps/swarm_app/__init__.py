"""Deep RL with Global State Prediction for robot swarms."""

from swarm_app.api import train
from swarm_app.config import SwarmConfig
from swarm_app.result import RunResult

__all__ = ["RunResult", "SwarmConfig", "train"]
