"""A CoppeliaSim scene of wheeled robots, stepped in lockstep through the makers' client."""

from swarm_zmq.coppeliasim.connection import CallError, Connection, client_class
from swarm_zmq.coppeliasim.names import SceneError, SceneNames
from swarm_zmq.coppeliasim.scene import Reading, Scene

__all__ = ["CallError", "Connection", "Reading", "Scene", "SceneError", "SceneNames", "client_class"]
