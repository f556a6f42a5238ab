"""Prompt sources: files, hub datasets and built-in tasks, as tokenised prompts."""

from relax_rollout.data.config import DataConfig, Source
from relax_rollout.data.loading import Data, load_data
from relax_rollout.data.rendering import ChatRenderer
from relax_rollout.data.stream import PromptStream

__all__ = ["ChatRenderer", "Data", "DataConfig", "PromptStream", "Source", "load_data"]
