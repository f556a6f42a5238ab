"""Deep RL with Global State Prediction for robot swarms."""

from runkit import RunResult
from swarm_app.api import train
from swarm_app.config import SwarmConfig

__all__ = ["RunResult", "SwarmConfig", "train"]
