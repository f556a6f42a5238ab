"""The LLM trainer as a function. Importing this does not import torch."""

from relax_app.api import train
from relax_app.config import TrainConfig
from runkit import RunResult

__all__ = ["RunResult", "TrainConfig", "train"]
