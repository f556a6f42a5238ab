"""Prompt sources: files, hub datasets and built-in tasks, as tokenized prompts."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
