"""ZeroMQ protocols of external robot simulators: RL-CollectiveTransport's ARGoS, and CoppeliaSim."""

from swarm_zmq.codec import Codec
from swarm_zmq.coppeliasim.connection import CoppeliaConnection, CoppeliaError, import_coppelia_client
from swarm_zmq.coppeliasim.names import SceneError, SceneNames, find_object
from swarm_zmq.coppeliasim.poses import Pose, make_pose, set_pose
from swarm_zmq.coppeliasim.scene import Scene, SceneState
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
