"""The descriptor of the Megatron trainer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from relax_backends.backend import TrainBackend, Unused
from relax_backends.megatron.config import MegatronConfig
from relax_core import InputError

if TYPE_CHECKING:
    from relax_backends.backend_config import BackendConfig
    from relax_backends.memory import MemoryEstimate, Workload
    from relax_backends.model.policy import Policy
    from relax_backends.model.spec import ModelSpec
    from relax_core import LogProbModel, Trainer


class MegatronBackend(TrainBackend):
    name = "megatron"
    settings = tuple(MegatronConfig.model_fields)
    needs_cluster = True
    shards_frozen_models = True
    # Megatron overlaps matmuls with collectives, and relies on one hardware queue for their order.
    environment = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}  # noqa: RUF012

    def python(self, config: BackendConfig) -> str | None:
        return config.megatron_python

    def check(self, config: BackendConfig, models: Sequence[ModelSpec], *, dry_run: bool) -> None:
        from relax_backends.megatron.families import require_supported
        from relax_backends.megatron.layout import ParallelLayout

        for spec in models:
            require_supported(spec, config.megatron_options if spec is models[0] else None)
            ParallelLayout.of(config).check(spec.architecture, config.trainer_ranks)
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
            # Under --fully-async the frozen models have processes of their own, where torch runs them.
            (not config.fully_async, ["sparse_attention"], "it is for --train-backend torch"),
            (config.tensor_model_parallel_size == 1, ["sequence_parallel"], "it needs --tensor-model-parallel-size"),
            (not whole_layers, ["recompute_method", "recompute_num_layers"], "it needs --recompute-granularity full"),
            (overridden, ["recompute_granularity"], "--gradient-checkpointing recomputes whole layers"),
        ]

    def describe(self, config: BackendConfig, ranks: int) -> str:
        from relax_backends.megatron.layout import ParallelLayout

        return f"Megatron, {ParallelLayout.of(config).describe(ranks)}"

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
