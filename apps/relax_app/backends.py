"""The one place that chooses between the trainers, and between the engines."""

import shutil
from importlib.util import find_spec
from typing import TYPE_CHECKING

from relax_app.config import TrainConfig
from relax_backends import EngineConfig, MegatronConfig, Policy, SglangConfig, TrainerConfig
from relax_backends.megatron.families import unsupported_reason
from relax_backends.megatron.layout import ParallelLayout
from relax_backends.megatron.memory import megatron_estimate
from relax_backends.memory import MemoryEstimate, Workload, trainer_estimate
from relax_backends.model.spec import ModelSpec
from relax_backends.probe import ProbedSync
from relax_backends.remote_teacher import RemoteTeacher
from relax_backends.sglang.config import unsupported_reason as unservable_reason
from relax_backends.trainer.forward import TorchForward
from relax_core import InputError, Trainer
from relax_core.seams.trainer import LogProbModel
from relax_core.seams.weights import WeightSync
from runkit import home_expanded

if TYPE_CHECKING:
    from relax_backends import SglangEngine


def check_backends(config: TrainConfig, model: ModelSpec, work: Workload, teacher: ModelSpec | None) -> None:
    """A dry run may be made where neither library is installed."""
    python = None if config.sglang_urls or config.dry_run else config.sglang_python
    if config.rollout_backend == "sglang" and python and not shutil.which(home_expanded(python)):
        raise InputError(f"sglang_python: there is no program {python}. In the repository, run: make backends")
    if model.adapter and config.rollout_backend == "sglang" and not (config.trains or config.load):
        raise InputError("SGLang gets an adapter only from a run. Evaluate it with --rollout-backend embedded.")
    _check_engine_split(config.rollout_num_gpus_per_engine, model)
    if config.rollout_backend == "sglang" and (reason := unservable_reason(model, config.rollout_num_gpus_per_engine)):
        raise InputError(f"SGLang cannot serve {model.name}: {reason}.")
    if config.train_backend != "megatron" or not config.trains:
        return
    for spec in filter(None, [model, work.reference, teacher]):
        if reason := unsupported_reason(spec, config.megatron_options if spec is model else None):
            raise InputError(f"Megatron cannot run {spec.name}: {reason}. Use --train-backend torch.")
        ParallelLayout.of(config).check(spec.architecture, work.ranks)
    if not find_spec("megatron"):
        if not config.dry_run:
            raise InputError(
                "train_backend: this interpreter has no Megatron. In the repository, run `make backends`, and add "
                "--megatron-python .backends/megatron/bin/python. Run a script of your own with that interpreter."
            )
    elif config.megatron_options:
        from relax_backends.megatron.options import check_options

        check_options(config.megatron_options)


def unused_settings(config: TrainConfig, model: ModelSpec) -> dict[str, str]:
    """Why each of the backends' settings that has no effect in this run has none, whatever its value."""
    on_cpu = model.device.type == "cpu"
    if config.resource and config.trains:  # The driver's own device says nothing of a cluster's.
        on_cpu = not any(gpus for _, gpus in config.resource.values())
    megatron, sglang = config.train_backend == "megatron", config.rollout_backend == "sglang"
    whole_layers = config.gradient_checkpointing or config.recompute_granularity == "full"
    # A judge always has an embedded engine. Under --fully-async, Megatron's frozen models are torch's.
    judged, all_megatron = bool(config.genrm_model_path), megatron and not config.fully_async
    plain = f"{model.name} takes the plain path, as {model.plain_path_reason}"
    engine = list(EngineConfig.model_fields)
    rules: list[tuple[object, list[str], str]] = [
        (not model.media_family, ["feature_cache_gib"], f"{model.name} is trained on text only"),
        (model.plain_path_reason, ["sparse_attention", "micro_batch_size"], plain),
        (model.plain_path_reason and not judged, ["cuda_graphs"], plain),
        (sglang and not judged, ["cuda_graphs"], "it is for the embedded engine, and SGLang has its own"),
        (config.sglang_urls and not judged, engine, "the servers of --sglang-urls keep their own settings"),
        (all_megatron, ["sparse_attention"], "it is for --train-backend torch"),
        (on_cpu, ["cuda_graphs", "sparse_attention", "pinned_offload"], "it needs a GPU"),
        (not megatron, ["megatron_python"], "it needs --train-backend megatron"),
        (config.tensor_model_parallel_size == 1, ["sequence_parallel"], "it needs --tensor-model-parallel-size"),
        (not whole_layers, ["recompute_method", "recompute_num_layers"], "it needs --recompute-granularity full"),
        (
            config.gradient_checkpointing and config.recompute_granularity == "selective",
            ["recompute_granularity"],
            "--gradient-checkpointing recomputes whole layers",
        ),
    ]
    return {name: reason for applies, names, reason in rules if applies for name in names}


def rank_memory(config: TrainConfig, spec: ModelSpec, work: Workload) -> MemoryEstimate:
    training = TrainerConfig.part_of(config)
    if config.train_backend == "megatron":
        return megatron_estimate(spec, training, MegatronConfig.part_of(config), work)
    return trainer_estimate(spec, training, work)


def open_trainer(config: TrainConfig, spec: ModelSpec, ranks: int, updates: int) -> Trainer:
    """Megatron, or more than one rank, needs the default process group."""
    from relax_backends import ShardedTrainer, TorchTrainer

    training = TrainerConfig.part_of(config)
    if config.train_backend == "megatron":
        from relax_backends.megatron.trainer import MegatronTrainer

        return MegatronTrainer(spec, training, MegatronConfig.part_of(config), updates)
    if ranks > 1:
        return ShardedTrainer(spec, training, updates)
    return TorchTrainer(Policy(spec, trainable=True), training, updates)


def open_frozen(config: TrainConfig, spec: ModelSpec, *, over_megatrons_ranks: bool = False) -> LogProbModel:
    if over_megatrons_ranks:
        from relax_backends.megatron.forward import MegatronForward

        return MegatronForward(spec, TrainerConfig.part_of(config), MegatronConfig.part_of(config))
    return TorchForward(Policy(spec), TrainerConfig.part_of(config))


def open_teacher(config: TrainConfig, spec: ModelSpec, *, over_megatrons_ranks: bool = False) -> LogProbModel:
    """For a teacher behind a URL, `spec` is the policy's."""
    if config.opd_teacher_url:
        return RemoteTeacher(config.opd_teacher_url, spec, timeout=config.sync_timeout)
    return open_frozen(config, spec, over_megatrons_ranks=over_megatrons_ranks)


def open_sglang(
    config: TrainConfig, spec: ModelSpec, work: Workload, *, url: str | None, shares_gpus: bool, threads: int
) -> "SglangEngine":
    from relax_backends import SglangEngine

    if url:
        return SglangEngine.attach(spec, url, timeout=config.service_start_timeout)
    return SglangEngine.launch(
        spec,
        SglangConfig.part_of(config),
        EngineConfig.part_of(config),
        start_timeout=config.service_start_timeout,
        sleeps=shares_gpus,
        threads=threads,
        longest=work.longest_generated,
    )


def confirmed(config: TrainConfig, sync: WeightSync, trainer: Trainer, spec: ModelSpec) -> WeightSync:
    """SGLang reports success for weights that it ignored, so each version brings log-probs to check it by."""
    return ProbedSync(sync, trainer, spec) if config.rollout_backend == "sglang" else sync


def _check_engine_split(gpus: int, model: ModelSpec) -> None:
    if gpus == 1:
        return
    heads, shared = model.text_config.num_attention_heads, model.cache_shape[1]
    # SGLang copies key-value heads where it has more ranks than there are.
    fitting = [size for size in range(heads, 0, -1) if heads % size == 0 and 0 in (shared % size, size % shared)]
    if gpus not in fitting:
        raise InputError(
            f"rollout_num_gpus_per_engine ({gpus}) does not divide the model's {heads} attention heads and {shared} "
            f"key-value heads. The nearest that does is {min(fitting, key=lambda size: abs(size - gpus))}."
        )
