"""The trainers and engines by name, and the descriptors of the built-in ones."""

from __future__ import annotations

import os.path
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from relax_backends.backend import Backend, EngineContext, RolloutBackend, TrainBackend, Unused
from relax_backends.config import EngineConfig
from relax_backends.megatron import families
from relax_backends.megatron.config import MegatronConfig
from relax_backends.megatron.layout import ParallelLayout
from relax_backends.sglang.config import SglangConfig, check_heads_divide, media_refusal, require_supported
from relax_core import InputError

if TYPE_CHECKING:
    from relax_backends.backend_config import BackendConfig
    from relax_backends.memory import MemoryEstimate, Workload
    from relax_backends.model.policy import Policy
    from relax_backends.model.spec import ModelSpec
    from relax_core import Engine, LogProbModel, Trainer

TRAIN_BACKENDS: dict[str, TrainBackend] = {}
ROLLOUT_BACKENDS: dict[str, RolloutBackend] = {}


def register_backend(backend: Backend) -> None:
    """Offer a trainer as `--train-backend NAME`, or an engine as `--rollout-backend NAME`."""
    if isinstance(backend, TrainBackend):
        TRAIN_BACKENDS[backend.name] = backend
    elif isinstance(backend, RolloutBackend):
        ROLLOUT_BACKENDS[backend.name] = backend
    else:
        raise InputError(f"Register an instance of a TrainBackend or of a RolloutBackend, not {backend!r}.")


class TorchBackend(TrainBackend):
    name = "torch"
    has_fast_path = True
    supports_lora = True
    streams = True
    supports_token_sets = True
    supports_moving_reference = True
    supports_routing_replay = True
    shards_frozen_models = True

    def fit_memory(self, config: BackendConfig, spec: ModelSpec, work: Workload, available: int) -> BackendConfig:
        from relax_backends.memory_plan import fit_trainer

        return fit_trainer(spec, config, work, available)

    def open(
        self, config: BackendConfig, spec: ModelSpec, *, ranks: int, updates: int, policy: Callable[[], Policy]
    ) -> Trainer:
        if ranks > 1:
            from relax_backends.trainer.sharded import ShardedTrainer

            return ShardedTrainer(spec, config, updates)
        from relax_backends.trainer.trainer import TorchTrainer

        return TorchTrainer(policy(), config, updates)

    def open_frozen(self, config: BackendConfig, spec: ModelSpec) -> LogProbModel:
        from relax_backends.model.sharded_policy import ShardedPolicy
        from relax_backends.trainer.sharded_forward import ShardedForward

        return ShardedForward(ShardedPolicy(spec), config)


class MegatronBackend(TrainBackend):
    name = "megatron"
    settings = tuple(MegatronConfig.model_fields)
    needs_cluster = True
    shards_frozen_models = True
    streams = True
    supports_lora = True
    continues_adapters = False
    supports_token_sets = True
    supports_moving_reference = True
    supports_routing_replay = True
    # Megatron overlaps matmuls with collectives, and relies on one hardware queue for their order.
    environment = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}  # noqa: RUF012

    def python(self, config: BackendConfig) -> str | None:
        return config.megatron_python

    def check(self, config: BackendConfig, models: Sequence[ModelSpec], *, dry_run: bool) -> None:
        for spec in models:
            families.require_supported(spec, config.megatron_options if spec is models[0] else None)
            ParallelLayout.of(config).check(spec.architecture, config.trainer_ranks)
        if config.routing_replay_setting:
            options = config.megatron_options
            if options.get("moe_router_fusion") or options.get("mlp_chunks_for_training", 1) != 1:
                raise InputError(
                    f"{config.routing_replay_setting}: Megatron's moe_router_fusion and mlp_chunks_for_training "
                    "would bypass it. Leave them out of --megatron-options."
                )
        self._check_transformer_engine(config, models, dry_run=dry_run)
        if not find_spec("megatron"):
            if not dry_run:
                raise InputError(
                    "train_backend: this interpreter has no Megatron. In the repository, run `make backends`, and add "
                    "--megatron-python .backends/megatron/bin/python. Run a script of your own with that interpreter."
                )
        elif config.megatron_options:
            from relax_backends.megatron.options import check_options

            check_options(config.megatron_options)

    def unused_settings(self, config: BackendConfig) -> Iterable[Unused]:
        whole_layers = config.gradient_checkpointing or config.recompute_granularity == "full"
        overridden = config.gradient_checkpointing and config.recompute_granularity == "selective"
        return [
            (config.tensor_model_parallel_size == 1, ["sequence_parallel"], "it needs --tensor-model-parallel-size"),
            (not whole_layers, ["recompute_method", "recompute_num_layers"], "it needs --recompute-granularity full"),
            (overridden, ["recompute_granularity"], "--gradient-checkpointing recomputes whole layers"),
        ]

    def describe(self, config: BackendConfig, ranks: int) -> str:
        layers = "plain torch layers"
        if self._wants_transformer_engine(config) and find_spec("transformer_engine"):
            layers = "TransformerEngine's layers"
        elif self._wants_transformer_engine(config):
            layers += ", as this interpreter has no TransformerEngine"
        return f"Megatron, {ParallelLayout.of(config).describe(ranks)}, {layers}"

    def estimate_memory(self, config: BackendConfig, spec: ModelSpec, work: Workload) -> MemoryEstimate:
        from relax_backends.megatron.memory import megatron_estimate

        return megatron_estimate(spec, config, config, work)

    def open(
        self, config: BackendConfig, spec: ModelSpec, *, ranks: int, updates: int, policy: Callable[[], Policy]
    ) -> Trainer:
        from relax_backends.megatron.trainer import MegatronTrainer

        return MegatronTrainer(spec, config, config, updates)

    def open_frozen(self, config: BackendConfig, spec: ModelSpec) -> LogProbModel:
        from relax_backends.megatron.forward import MegatronForward

        return MegatronForward(spec, config, config)

    def _wants_transformer_engine(self, config: BackendConfig) -> bool:
        on_gpus = config.layout is not None and config.layout.roles["actor"].gpus > 0
        return on_gpus and config.megatron_options.get("transformer_impl") != "local"

    def _check_transformer_engine(self, config: BackendConfig, models: Sequence[ModelSpec], *, dry_run: bool) -> None:
        on_gpus = config.layout is not None and config.layout.roles["actor"].gpus > 0
        if on_gpus and (dry_run or find_spec("transformer_engine")):
            return
        if config.use_precision_aware_optimizer and not config.optimizer_cpu_offload:
            raise InputError(
                "use_precision_aware_optimizer: it needs GPUs and TransformerEngine, or else --optimizer-cpu-offload."
            )
        if self._wants_transformer_engine(config) and any(getattr(m.text_config, "num_experts", 0) for m in models):
            raise InputError(
                "train_backend: without TransformerEngine, Megatron loops over the experts in Python, which is slow. "
                "Build it with `make backends`, or accept that with --megatron-transformer-impl local."
            )


class EmbeddedBackend(RolloutBackend):
    name = "embedded"
    has_fast_path = True
    supports_routing_replay = True

    def sampling_mask_refusal(self, given: Mapping[str, Any]) -> str | None:
        return None

    def memory_asleep(self, spec: ModelSpec) -> int:
        from relax_backends.memory import LIBRARIES

        return 2 * LIBRARIES + spec.parameter_count * spec.dtype.itemsize

    def open(self, config: BackendConfig, spec: ModelSpec, context: EngineContext) -> Engine:
        from relax_backends.engine.engine import EmbeddedEngine
        from relax_backends.hardware import total_memory
        from relax_backends.memory import LIBRARIES, check_engine_memory, trainer_estimate
        from relax_backends.memory_plan import fit_cache
        from relax_backends.model.policy import Policy

        work = context.work if context.policy else context.work.without_training()
        resident = trainer_estimate(spec, config, work).resident
        if context.shares_gpus and not context.policy:
            trainer = config.trainer.estimate_memory(config, spec, context.work)
            resident += LIBRARIES if config.offload_train else trainer.resident
        config = fit_cache(spec, config, work, resident, total_memory(spec.device))
        if context.policy:
            return EmbeddedEngine(context.policy(), config)
        check_engine_memory(spec, config, work)
        return EmbeddedEngine(Policy(spec), config)


class SglangBackend(RolloutBackend):
    name = "sglang"
    settings = tuple(SglangConfig.model_fields)
    runs_servers = True
    attaches = True
    supports_routing_replay = True

    def implied_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """SGLang takes most of each GPU that it shares, so a colocated trainer has to move out."""
        on_gpus = all((given.get("resource") or {}).get(role, (0, 0))[1] for role in ("actor", "rollout"))
        return {"offload_train": True} if on_gpus and not (given.get("fully_async") or given.get("hybrid")) else {}

    def sampling_mask_refusal(self, given: Mapping[str, Any]) -> str | None:
        if len([kind for kind in given.get("sglang_engine_kinds", ()) if kind != "placeholder"]) < 2:
            return None
        return (
            "SGLang's router does not pass the request for masks on. Leave out --sglang-engine-kinds, so that each "
            "engine is one server, and ask --resource for more engines"
        )

    def gpus_per_engine(self, config: BackendConfig) -> int:
        return config.gpus_per_engine

    def model_shards(self, config: BackendConfig) -> int:
        return config.rollout_num_gpus_per_engine

    def media_refusal(self, spec: ModelSpec) -> str | None:
        return media_refusal(spec)

    def urls(self, config: BackendConfig) -> Sequence[str]:
        return config.sglang_urls

    def check(self, config: BackendConfig, models: Sequence[ModelSpec], *, dry_run: bool) -> None:
        model, python = models[0], None if config.sglang_urls or dry_run else config.sglang_python
        if python and not shutil.which(os.path.expanduser(python)):  # noqa: PTH111
            raise InputError(f"sglang_python: there is no program {python}. In the repository, run: make backends")
        check_heads_divide(model, config.rollout_num_gpus_per_engine)
        require_supported(model, config.rollout_num_gpus_per_engine)
        if config.returns_routed_experts and len([k for k in config.sglang_engine_kinds if k != "placeholder"]) > 1:
            raise InputError(
                "use_rollout_routing_replay: SGLang's router does not pass the experts on. Leave out "
                "--sglang-engine-kinds, so that each engine is one server, and ask --resource for more engines."
            )

    def unused_settings(self, config: BackendConfig) -> Iterable[Unused]:
        if "genrm" in config.role_names:  # A judge always has an embedded engine, which reads these settings.
            return ()
        return [
            (config.sglang_urls, EngineConfig.model_fields, "the servers of --sglang-urls keep their own settings")
        ]

    def describe(self, config: BackendConfig, ranks: int) -> str:
        servers = "attached" if config.sglang_urls else " + ".join(config.sglang_engine_kinds)
        return f"SGLang, {servers}, TP {config.rollout_num_gpus_per_engine}"

    def open(self, config: BackendConfig, spec: ModelSpec, context: EngineContext) -> Engine:
        from relax_backends.hardware import GIB
        from relax_backends.memory import cache_tokens
        from relax_backends.sglang.engine import SglangEngine

        if context.url:
            return SglangEngine.attach(
                spec,
                context.url,
                timeout=config.service_start_timeout,
                routed_experts=config.returns_routed_experts,
                longest=context.work.longest_generated,
            )
        if spec.device.type == "cuda":
            _require_compilers()
        if context.policy and context.shares_gpus:  # Otherwise SGLang would fill the GPU before the trainer loads.
            config = config.with_derived(kv_cache_gib=cache_tokens(spec, config) * spec.cache_bytes_per_token / GIB)
        return SglangEngine.launch(
            spec,
            SglangConfig.part_of(config),
            EngineConfig.part_of(config),
            start_timeout=config.service_start_timeout,
            sleeps=context.shares_gpus,
            threads=context.threads,
            longest=context.work.longest_generated,
            routed_experts=config.returns_routed_experts,
        )


def _require_compilers() -> None:
    from relax_backends.doctor.environment import sglang_compilers

    for finding in sglang_compilers():
        if finding.verdict == "fault":
            raise InputError(f"rollout_backend: an engine's node has no working {finding.subject}. {finding.detail}")


for _backend in (TorchBackend(), MegatronBackend(), EmbeddedBackend(), SglangBackend()):
    register_backend(_backend)
