"""Samples, algorithms and seams for RL post-training. Importing this does not import torch."""

from typing import TYPE_CHECKING, Any

from relax_core.algorithms.config import AlgorithmConfig
from relax_core.algorithms.grpo import clipped_surrogate, group_advantage
from relax_core.algorithms.interface import Algorithm, LossInputs, TokenLoss
from relax_core.algorithms.registry import get_algorithm, register_algorithm
from relax_core.cluster_config import ClusterConfig
from relax_core.config import EvalConfig, RolloutConfig
from relax_core.errors import InputError, RunError
from relax_core.sample import Group, Media, Prompt, Sample, Status
from relax_core.seams.engine import Engine, Generation, Request, SamplingParams
from relax_core.seams.trainer import Loss, Trainer

if TYPE_CHECKING:
    from relax_core.algorithms.objective import StepLoss

__all__ = [
    "Algorithm",
    "AlgorithmConfig",
    "ClusterConfig",
    "Engine",
    "EvalConfig",
    "Generation",
    "Group",
    "InputError",
    "Loss",
    "LossInputs",
    "Media",
    "Prompt",
    "Request",
    "RolloutConfig",
    "RunError",
    "Sample",
    "SamplingParams",
    "Status",
    "StepLoss",
    "TokenLoss",
    "Trainer",
    "clipped_surrogate",
    "get_algorithm",
    "group_advantage",
    "register_algorithm",
]


def __getattr__(name: str) -> Any:
    if name != "StepLoss":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from relax_core.algorithms.objective import StepLoss

    return StepLoss
