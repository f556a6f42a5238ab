"""Advantage functions and losses, and the registry that pairs them under a name."""
