"""The settings of a job's models, trainer and engine, as one config."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import model_validator

from relax_backends.backend import RolloutBackend, TrainBackend
from relax_backends.config import EngineConfig, LoraConfig, ModelConfig, TrainerConfig
from relax_backends.megatron.config import MegatronConfig
from relax_backends.registry import ROLLOUT_BACKENDS, TRAIN_BACKENDS
from relax_backends.sglang.config import SglangConfig
from relax_core import JobConfig, import_module, suggest


def usual_lr(has_adapters: bool, is_sft: bool) -> float:
    """Adapters learn best at about ten times the rate of whole weights, and SFT at ten times that of RL or DPO."""
    return (1e-6, 1e-5, 1e-4)[has_adapters + is_sft]


class BackendConfig(ModelConfig, JobConfig, TrainerConfig, LoraConfig, EngineConfig, MegatronConfig, SglangConfig):
    @classmethod
    def implied_defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        later = super().implied_defaults(given)  # It imports the plugins, which may register a backend.
        engines = ROLLOUT_BACKENDS.get(given.get("rollout_backend", ""))
        implied = engines.implied_defaults(given) if engines else {}
        implied |= {"keep_sampling_mask": True} if cls._can_keep_sampling_mask(given) else {}
        is_adapted, is_sft = bool(given.get("lora_rank")), given.get("loss_type") == "sft"
        return implied | ({"lr": usual_lr(is_adapted, is_sft)} if is_adapted or is_sft else {}) | later

    @classmethod
    def _can_keep_sampling_mask(cls, given: Mapping[str, Any]) -> bool:
        try:
            top_p, top_k = float(given.get("rollout_top_p", 1)), int(given.get("rollout_top_k", -1))
            return not (cls.sampling_mask_problem(top_p, top_k) or cls._sampling_mask_refusal(given))
        except (KeyError, TypeError, ValueError):
            return False  # The settings are not validated yet, and that will name the mistake.

    @classmethod
    def _sampling_mask_refusal(cls, given: Mapping[str, Any]) -> str | None:
        trainer, engine = (given.get(k, cls.model_fields[k].default) for k in ("train_backend", "rollout_backend"))
        if not TRAIN_BACKENDS[trainer].supports_token_sets:
            return f"the {trainer} trainer scores only the sampled tokens"
        return ROLLOUT_BACKENDS[engine].sampling_mask_refusal(given)

    def with_model_defaults(self, model: Any) -> Self:
        """In bfloat16 the engine's and the trainer's log-probs differ enough to bias the gradient, so correct it."""
        # The driver of a run on Ray reads the model on its CPU.
        on_gpus = any(gpus for _, gpus in (self.resource or {}).values())
        rounds = model.dtype.itemsize < 4 or (on_gpus and self.dtype == "auto")
        samples = self.trains and not self.is_offline
        is_open = samples and not self.ratio_to_engine and "use_tis" not in self.model_fields_set
        return self.with_derived(use_tis=True) if rounds and is_open else self

    @property
    def trainer(self) -> TrainBackend:
        return TRAIN_BACKENDS[self.train_backend]

    @property
    def engine(self) -> RolloutBackend:
        return ROLLOUT_BACKENDS[self.rollout_backend]

    @property
    def trainer_streams(self) -> bool:
        """In one process there is no other rank, and no sampling that training could overlap."""
        return bool(self.resource) and self.trains and self.trainer.streams

    @property
    def engine_gpus(self) -> int:
        return self.engine.gpus_per_engine(self)

    @property
    def engine_urls(self) -> tuple[str, ...]:
        return tuple(self.engine.urls(self))

    @property
    def takes_outside_engines(self) -> bool:
        return self.engine.attaches

    @property
    def trainer_ranks(self) -> int:
        return layout.roles["actor"].count if (layout := self.layout) else 1

    @property
    def shards_frozen_models(self) -> bool:
        """Whether a reference or a teacher in the trainer's processes is split over them."""
        return self.trainer.shards_frozen_models and (self.trainer.needs_cluster or self.trainer_ranks > 1)

    @property
    def refers_to_base_weights(self) -> bool:
        """Whether the reference model is the trainer's own with its adapters off, and so needs no memory."""
        beside_trainer = self.moves_reference or not self.fully_async
        return bool(self.lora_rank) and self.trains and not self.ref_load and beside_trainer

    @property
    def routing_replay_setting(self) -> str | None:
        """The setting that turns routing replay on, if one does."""
        names = ("use_rollout_routing_replay", "use_routing_replay") if self.trains else ()
        return next((name for name in names if getattr(self, name)), None)

    @property
    def returns_routed_experts(self) -> bool:
        return self.trains and self.use_rollout_routing_replay

    @model_validator(mode="after")
    def _check_backends(self) -> Self:
        if self.train_backend not in TRAIN_BACKENDS or self.rollout_backend not in ROLLOUT_BACKENDS:
            for plugin in self.plugins:
                import_module(plugin)
        for key, known in (("train_backend", TRAIN_BACKENDS), ("rollout_backend", ROLLOUT_BACKENDS)):
            if (name := getattr(self, key)) not in known:
                raise ValueError(f"{key}: there is no backend '{name}'. {suggest(name, known)}")
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr ({self.min_lr}) is above lr ({self.lr}).")
        if not self.trains:
            return self
        asked = "cuda" if any(gpus for _, gpus in (self.resource or {}).values()) else "cpu"
        if self.resource and self.device not in ("auto", asked):
            raise ValueError(f"device ({self.device}) contradicts the GPUs in resource, which decides. Unset it.")
        if self.trainer.needs_cluster and not self.resource:
            example = """'{"actor": [1, 8], "rollout": [1, 8]}'"""
            raise ValueError(f"{self.train_backend} needs --resource, such as {example}.")
        if self.lora_rank and not self.trainer.supports_lora:
            raise ValueError(f"lora_rank: the {self.train_backend} trainer cannot train adapters.")
        if self.ref_update_interval and not self.trainer.supports_moving_reference:
            raise ValueError(f"ref_update_interval: the {self.train_backend} trainer cannot copy its weights.")
        if self.routing_replay_setting and not self.trainer.supports_routing_replay:
            raise ValueError(f"{self.routing_replay_setting}: the {self.train_backend} trainer cannot replay routing.")
        if self.returns_routed_experts and not self.engine.supports_routing_replay:
            raise ValueError(f"use_rollout_routing_replay: the {self.rollout_backend} engine returns no experts.")
        if self.keep_sampling_mask and (refusal := self._sampling_mask_refusal(dict(self))):
            raise ValueError(f"keep_sampling_mask: {refusal}.")
        if self.opd_log_prob_top_k and not self.trainer.supports_token_sets:
            raise ValueError(f"opd_log_prob_top_k: the {self.train_backend} trainer scores only the sampled tokens.")
        if self.use_distributed_optimizer and self.optimizer != "adam":
            raise ValueError("use_distributed_optimizer needs --optimizer adam.")
        engines = (len(self.sglang_urls), 0)
        if self.sglang_urls and engines != (self.resource.get("rollout") if self.resource else (1, 0)):
            raise ValueError(f"sglang_urls have their own GPUs, so --resource must give rollout {list(engines)}.")
        return self
