"""Wire protocols of outside simulators. The names here speak the one of RL-CollectiveTransport's ARGoS simulator."""

from swarm_zmq.codec import Codec
from swarm_zmq.errors import EndpointError, PeerTimeout, ProtocolError
from swarm_zmq.handshake import Handshake
from swarm_zmq.simulator_end import Reply, SimulatorEnd
from swarm_zmq.state import State
from swarm_zmq.trainer_end import TrainerEnd
from swarm_zmq.world import Event, EventKind
from swarm_zmq.zmq_utility import ZMQ_Utility

__all__ = [
    "Codec",
    "EndpointError",
    "Event",
    "EventKind",
    "Handshake",
    "PeerTimeout",
    "ProtocolError",
    "Reply",
    "SimulatorEnd",
    "State",
    "TrainerEnd",
    "ZMQ_Utility",
]
