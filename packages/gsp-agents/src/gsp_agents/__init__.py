"""Deep RL learners and Global State Prediction for robot swarms."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gsp_agents.config import ActorConfig

if TYPE_CHECKING:
    from gsp_agents.actor import Actor
    from gsp_agents.descent import Descent
    from gsp_agents.environment import Environment, Spec, Step, StepError
    from gsp_agents.evaluation import Evaluation, evaluate
    from gsp_agents.gymnasium_environment import GymnasiumEnvironment
    from gsp_agents.learners.learner import Head, Learner, Update
    from gsp_agents.parts import Parts
    from gsp_agents.pettingzoo_environment import PettingZooEnvironment
    from gsp_agents.training import TrainingLoop

__all__ = [
    "Actor",
    "ActorConfig",
    "Descent",
    "Environment",
    "Evaluation",
    "GymnasiumEnvironment",
    "Head",
    "Learner",
    "Parts",
    "PettingZooEnvironment",
    "Spec",
    "Step",
    "StepError",
    "TrainingLoop",
    "Update",
    "evaluate",
]

# Imported on first use, so that reading a config does not wait for torch.
_MODULES = {
    "Actor": "actor",
    "Descent": "descent",
    "Environment": "environment",
    "Evaluation": "evaluation",
    "GymnasiumEnvironment": "gymnasium_environment",
    "Head": "learners.learner",
    "Learner": "learners.learner",
    "Parts": "parts",
    "PettingZooEnvironment": "pettingzoo_environment",
    "Spec": "environment",
    "Step": "environment",
    "StepError": "environment",
    "TrainingLoop": "training",
    "Update": "learners.learner",
    "evaluate": "evaluation",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
