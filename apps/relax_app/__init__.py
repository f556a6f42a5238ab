"""The LLM trainer as a function. Importing this does not import torch."""

from relax_app.api import RunResult, train
from relax_app.config import TrainConfig

__all__ = ["RunResult", "TrainConfig", "train"]
