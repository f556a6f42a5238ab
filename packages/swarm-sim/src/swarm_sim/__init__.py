"""A batched simulator of robots that carry a payload together."""

from swarm_sim.arena import ARENA
from swarm_sim.config import TransportConfig
from swarm_sim.layout import Layout
from swarm_sim.mask import SensorMask
from swarm_sim.parallel import parallel_env
from swarm_sim.scripted import drive_to_goal
from swarm_sim.tick import Tick
from swarm_sim.transport import Transport

__all__ = ["ARENA", "Layout", "SensorMask", "Tick", "Transport", "TransportConfig", "drive_to_goal", "parallel_env"]
