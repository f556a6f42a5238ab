"""Agents: tools, environments and external programs that take several turns with the model."""
