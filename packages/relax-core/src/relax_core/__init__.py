"""Samples, algorithms and seams for RL post-training. Importing this does not import torch."""

from relax_core.algorithms.config import AlgorithmConfig
from relax_core.algorithms.grpo import clipped_surrogate, group_advantage
from relax_core.algorithms.interface import Algorithm, LossInputs, TokenLoss
from relax_core.algorithms.registry import get_algorithm, register_algorithm
from relax_core.cluster_config import ClusterConfig
from relax_core.config import EvalConfig, RolloutConfig
from relax_core.errors import InputError, RunError
from relax_core.sample import Group, Media, Prompt, Sample, Status
from relax_core.seams.bus import SampleBus
from relax_core.seams.engine import Engine, Generation, Request, SamplingParams
from relax_core.seams.runtime import Placement, Runtime
from relax_core.seams.trainer import Loss, Trainer
from relax_core.seams.weights import WeightSync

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
    "Placement",
    "Prompt",
    "Request",
    "RolloutConfig",
    "RunError",
    "Runtime",
    "Sample",
    "SampleBus",
    "SamplingParams",
    "Status",
    "TokenLoss",
    "Trainer",
    "WeightSync",
    "clipped_surrogate",
    "get_algorithm",
    "group_advantage",
    "register_algorithm",
]
