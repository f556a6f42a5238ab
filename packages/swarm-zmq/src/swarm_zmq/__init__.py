"""ZeroMQ protocols of external robot simulators: RL-CollectiveTransport's ARGoS, and CoppeliaSim."""

from swarm_zmq.codec import Codec
from swarm_zmq.coppeliasim.connection import CallError as CoppeliaError
from swarm_zmq.coppeliasim.connection import Connection as CoppeliaConnection
from swarm_zmq.coppeliasim.connection import client_class as import_coppelia_client
from swarm_zmq.coppeliasim.frames import Frame as Pose
from swarm_zmq.coppeliasim.frames import set_frame as set_pose
from swarm_zmq.coppeliasim.frames import upright as make_pose
from swarm_zmq.coppeliasim.names import SceneError, SceneNames
from swarm_zmq.coppeliasim.names import find as find_object
from swarm_zmq.coppeliasim.scene import Reading as SceneState
from swarm_zmq.coppeliasim.scene import Scene
from swarm_zmq.errors import EndpointError, PeerTimeout, ProtocolError
from swarm_zmq.handshake import Handshake
from swarm_zmq.simulator_end import Reply, SimulatorEnd
from swarm_zmq.sockets import MAX_FRAME_BYTES
from swarm_zmq.state import State
from swarm_zmq.trainer_end import TrainerEnd
from swarm_zmq.world import Event, EventKind
from swarm_zmq.zmq_utility import ZMQ_Utility

__all__ = [
    "MAX_FRAME_BYTES",
    "Codec",
    "CoppeliaConnection",
    "CoppeliaError",
    "EndpointError",
    "Event",
    "EventKind",
    "Handshake",
    "PeerTimeout",
    "Pose",
    "ProtocolError",
    "Reply",
    "Scene",
    "SceneError",
    "SceneNames",
    "SceneState",
    "SimulatorEnd",
    "State",
    "TrainerEnd",
    "ZMQ_Utility",
    "find_object",
    "import_coppelia_client",
    "make_pose",
    "set_pose",
]
