"""Chooses the memory settings that the user left unset, so that the job fits its device and fills it."""

from typing import Any, TypeVar

from relax_backends.config import EngineConfig, TrainerConfig
from relax_backends.hardware import GIB
from relax_backends.memory import Workload, cache_tokens, engine_workspace, trainer_estimate
from relax_backends.model.spec import ModelSpec

Trainer = TypeVar("Trainer", bound=TrainerConfig)
Engine = TypeVar("Engine", bound=EngineConfig)

# The rest is for the allocator's fragmentation, and for what the estimates miss.
_TRAINING_SHARE, _GENERATING_SHARE = 0.88, 0.93
_CPU_STATE_SHARE = 0.15
_GPU_TOKEN_BUDGETS = (16384, 12288, 8192, 6144, 4096, 2048)


def fit_trainer(spec: ModelSpec, config: Trainer, work: Workload, available: int) -> Trainer:
    """The largest token budget that fits without checkpointing, or else with it, or else the leanest settings."""
    budgets = [config.token_budget(spec.device.type)]
    if spec.device.type != "cpu" and not config.max_tokens_per_gpu:
        budgets = list(_GPU_TOKEN_BUDGETS)
    for checkpointing in (False, True) if config.gradient_checkpointing is None else [config.gradient_checkpointing]:
        for budget in budgets:
            chosen: dict[str, Any] = {"max_tokens_per_gpu": budget, "gradient_checkpointing": checkpointing}
            if (
                trainer_estimate(spec, fitted := config.with_derived(**chosen), work).peak
                <= _TRAINING_SHARE * available
            ):
                return fitted
    return fitted


def fit_cache(spec: ModelSpec, config: Engine, work: Workload, resident: int, available: int) -> Engine:
    """On a GPU, give the cache what is not `resident` while the engine runs, up to what the job can use."""
    config = _fit_requests(spec, config, work, resident, available)
    if config.kv_cache_gib or spec.device.type == "cpu" or not work.longest_generated:
        return config
    tokens = (
        int(_GENERATING_SHARE * available - resident - engine_workspace(spec, config)) // spec.cache_bytes_per_token
    )
    if spec.plain_path_reason:  # The model's own cache grows by copying, and is not ours to measure.
        tokens = min(tokens, cache_tokens(spec, config))
    # The engine keeps a few slots free for each running request.
    tokens = max(work.longest_generated, min(tokens, config.max_running_requests * (work.longest_generated + 8)))
    return config.with_derived(kv_cache_gib=tokens * spec.cache_bytes_per_token / GIB)


def _fit_requests(spec: ModelSpec, config: Engine, work: Workload, resident: int, available: int) -> Engine:
    """Each running request of a recurrent model has a large state, so fewer may fit than the default."""
    if not spec.state_bytes or "max_running_requests" in config.model_fields_set:
        return config
    one, two = (engine_workspace(spec, config.with_derived(max_running_requests=count)) for count in (1, 2))
    room, each = _CPU_STATE_SHARE * available, two - one
    if spec.device.type != "cpu":
        room = _GENERATING_SHARE * available - resident - (config.kv_cache_gib or 0) * GIB
        # Responses are on average half way to their end, or less.
        each += 0 if config.kv_cache_gib else spec.cache_bytes_per_token * work.longest_generated // 2
    return config.with_derived(max_running_requests=max(1, min(config.max_running_requests, int(room - one) // each)))
