"""Prompt samplers: which prompts are worth generating for."""
