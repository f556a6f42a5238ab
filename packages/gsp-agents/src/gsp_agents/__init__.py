"""Deep RL learners and Global State Prediction for robot swarms."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gsp_agents.config import ActorConfig

if TYPE_CHECKING:
    from gsp_agents.actor import Actor
    from gsp_agents.environment import Environment, Spec, Step, StepError
    from gsp_agents.evaluation import Evaluation, evaluate
    from gsp_agents.gymnasium_environment import GymnasiumEnvironment
    from gsp_agents.training import TrainingLoop

__all__ = [
    "Actor",
    "ActorConfig",
    "Environment",
    "Evaluation",
    "GymnasiumEnvironment",
    "Spec",
    "Step",
    "StepError",
    "TrainingLoop",
    "evaluate",
]

# Imported on first use, so that reading a config does not wait for torch.
_MODULES = {
    "Actor": "actor",
    "Environment": "environment",
    "Evaluation": "evaluation",
    "GymnasiumEnvironment": "gymnasium_environment",
    "Spec": "environment",
    "Step": "environment",
    "StepError": "environment",
    "TrainingLoop": "training",
    "evaluate": "evaluation",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
