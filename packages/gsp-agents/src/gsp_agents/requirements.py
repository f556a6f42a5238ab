"""Refuses settings that do not suit the task or the custom parts."""

from gsp_agents.config import ActorConfig
from gsp_agents.environment import Spec
from gsp_agents.parts import Parts
from gsp_agents.schemes import SCHEMES

_END_TO_END = ("DQN", "DDQN", "IPPO", "MAPPO")


def check_compatible(config: ActorConfig, spec: Spec, parts: Parts) -> None:
    name, takes, has = config.learning_scheme, config.scheme.actions, "discrete" if spec.action_count else "continuous"
    if takes not in (has, "either"):
        suitable = [other for other, scheme in SCHEMES.items() if scheme.actions in (has, "either")]
        flat = " Or open the task with flat_actions." if spec.choices and takes == "discrete" else ""
        raise ValueError(f"learning_scheme: {name} needs {takes} actions. Use one of {', '.join(suitable)}.{flat}")
    if spec.choices and config.scheme.is_on_policy:  # PPO draws each entry from a categorical distribution.
        has = "discrete"
    if takes == "either" and config.continuous_actions == (has == "discrete"):
        flat = " Open it with flat_actions." if spec.choices and has == "continuous" else ""
        raise ValueError(f"continuous_actions: this task has only {has} actions.{flat}")
    for_transport = {
        "gsp": config.gsp and not (parts.message and parts.target),
        "raw_messages": config.raw_messages and not parts.message,
        "global_knowledge": config.global_knowledge,
        "observation_scaling": config.observation_scaling == "transport",
    }
    for key, is_set in for_transport.items():
        if is_set and not spec.transport:
            way = " Give it a message and a target of your own." if key == "gsp" else ""
            raise ValueError(
                f"{key}: this needs the transport task's sensors and payload, which this task lacks.{way}"
            )
    _check_prediction(config, spec, parts)


def _check_prediction(config: ActorConfig, spec: Spec, parts: Parts) -> None:
    if config.sends_messages and config.gsp_message == "force" and not (parts.message or spec.proximity_end):
        raise ValueError("gsp_message: the force comes from a sensor that these robots lack. Set force_sensor.")
    if not config.gsp:
        return
    if config.gsp_target != "turn" and not (parts.target or config.shares_predictions or config.gsp_observation):
        raise ValueError(
            f"gsp_target: each robot predicts the {config.gsp_target} in its own frame. "
            "Set broadcast or neighbors, or gsp_observation."
        )
    if config.gsp_end_to_end and (parts.learner or parts.predictor or config.learning_scheme not in _END_TO_END):
        raise ValueError(f"gsp_end_to_end: it needs a built-in predictor, and the built-in {', '.join(_END_TO_END)}.")
