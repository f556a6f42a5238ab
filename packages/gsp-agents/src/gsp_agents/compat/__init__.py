"""The classes of GSP-RL 1.2.0, so that a program written for it ports by changing its imports."""

from gsp_agents.compat.actor import Actor
from gsp_agents.compat.aids import NetworkAids
from gsp_agents.compat.attention import AttentionEncoder
from gsp_agents.compat.buffers import AttentionSequenceReplayBuffer, ReplayBuffer, SequenceReplayBuffer
from gsp_agents.compat.hyperparameters import Hyperparameters
from gsp_agents.compat.mlps import DDQN, DQN, DDPGActorNetwork, DDPGCriticNetwork, TD3ActorNetwork, TD3CriticNetwork
from gsp_agents.compat.recurrent import EnvironmentEncoder, RDDPGActorNetwork, RDDPGCriticNetwork

__all__ = [
    "DDQN",
    "DQN",
    "Actor",
    "AttentionEncoder",
    "AttentionSequenceReplayBuffer",
    "DDPGActorNetwork",
    "DDPGCriticNetwork",
    "EnvironmentEncoder",
    "Hyperparameters",
    "NetworkAids",
    "RDDPGActorNetwork",
    "RDDPGCriticNetwork",
    "ReplayBuffer",
    "SequenceReplayBuffer",
    "TD3ActorNetwork",
    "TD3CriticNetwork",
]
