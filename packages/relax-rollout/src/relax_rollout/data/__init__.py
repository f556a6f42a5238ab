"""Prompt sources: files, hub datasets and built-in tasks, as tokenized prompts."""
