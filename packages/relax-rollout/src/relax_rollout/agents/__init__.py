"""Agents: tools, environments and outside programs that take several turns with the model."""

from relax_core import LimitReachedError
from relax_rollout.agents.building import build_agent
from relax_rollout.agents.config import AgentConfig
from relax_rollout.agents.toolbox import load_tools

__all__ = ["AgentConfig", "LimitReachedError", "build_agent", "load_tools"]
