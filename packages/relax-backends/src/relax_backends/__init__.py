"""Trainers and inference engines. The configs import without torch; the rest loads on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from relax_backends.config import EngineConfig, ModelConfig, TrainerConfig
from relax_backends.lora_config import LoraConfig
from relax_backends.megatron.config import MegatronConfig
from relax_backends.sglang.config import SglangConfig

if TYPE_CHECKING:
    from relax_backends.engine.engine import EmbeddedEngine
    from relax_backends.model.policy import Policy
    from relax_backends.model.spec import ModelSpec, inspect_model
    from relax_backends.sglang.engine import SglangEngine
    from relax_backends.trainer.critic import TorchCritic
    from relax_backends.trainer.export import export_model
    from relax_backends.trainer.sharded import ShardedTrainer
    from relax_backends.trainer.trainer import TorchTrainer

__all__ = [
    "EmbeddedEngine",
    "EngineConfig",
    "LoraConfig",
    "MegatronConfig",
    "ModelConfig",
    "ModelSpec",
    "Policy",
    "SglangConfig",
    "SglangEngine",
    "ShardedTrainer",
    "TorchCritic",
    "TorchTrainer",
    "TrainerConfig",
    "export_model",
    "inspect_model",
]

_HOMES = {
    "EmbeddedEngine": "engine.engine",
    "ModelSpec": "model.spec",
    "Policy": "model.policy",
    "SglangEngine": "sglang.engine",
    "ShardedTrainer": "trainer.sharded",
    "TorchCritic": "trainer.critic",
    "TorchTrainer": "trainer.trainer",
    "export_model": "trainer.export",
    "inspect_model": "model.spec",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
