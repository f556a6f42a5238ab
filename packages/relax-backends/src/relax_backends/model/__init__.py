"""Hugging Face models, prepared for packed computation."""
