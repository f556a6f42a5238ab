"""Deep RL with Global State Prediction for robot swarms."""

from swarm_app.api import RunResult, train
from swarm_app.config import SwarmConfig

__all__ = ["RunResult", "SwarmConfig", "train"]
