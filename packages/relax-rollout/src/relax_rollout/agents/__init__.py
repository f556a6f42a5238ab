"""Agents: tools, environments and outside programs that take several turns with the model."""

from relax_rollout.agents.config import AgentConfig

__all__ = ["AgentConfig"]
