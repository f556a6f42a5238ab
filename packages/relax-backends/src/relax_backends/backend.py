"""How a trainer or an engine is declared. Nothing outside a descriptor branches on a backend's name.

Descriptors import their libraries inside their methods, so that settings can be checked without torch.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relax_backends.backend_config import BackendConfig
    from relax_backends.memory import MemoryEstimate, Workload
    from relax_backends.model.policy import Policy
    from relax_backends.model.spec import ModelSpec
    from relax_core import Engine, LogProbModel, Trainer

Unused = tuple[object, Collection[str], str]
"""Whether a rule applies, the settings that then have no effect, and why."""


class Backend(ABC):
    name: str
    settings: Collection[str] = ()
    """Its own settings. Choosing another backend withdraws them."""
    has_fast_path: bool = False
    """It runs `Policy`, so it shares prefixes for the families that have the fast path."""
    supports_routing_replay: bool = False
    """An engine returns `routed_experts`. A trainer follows them, and has `log_probs_and_experts`."""

    def check(self, config: BackendConfig, models: Sequence[ModelSpec], *, dry_run: bool) -> None:  # noqa: B027
        """Raise InputError for what it cannot run. The first model is the policy. A dry run may lack its library."""

    def unused_settings(self, config: BackendConfig) -> Iterable[Unused]:
        return ()

    def describe(self, config: BackendConfig, ranks: int) -> str:
        return self.name


class TrainBackend(Backend):
    needs_cluster: bool = False
    """It runs only on Ray, and needs a process group even on one rank."""
    streams: bool = False
    """Its trainer is a `StreamingTrainer`. Any other gets each update whole, on every rank, through `step`."""
    supports_token_sets: bool = False
    """It scores a loss's `token_sets`, follows sampling masks in `log_probs`, and a teacher has `top_log_probs`."""
    supports_lora: bool = False
    """Its trainer also has `TorchTrainer`'s `base` and `merged_weights`."""
    continues_adapters: bool = True
    """With `supports_lora`, it also trains an adapter that is given as the model."""
    supports_moving_reference: bool = False
    """Its trainer is also a `relax_backends.moving_reference.CopyableTrainer`."""
    shards_frozen_models: bool = False
    """`open_frozen` splits the reference and the teacher over the trainer's ranks, if those have a process group."""
    environment: Mapping[str, str] = {}
    """Defaults for the environment variables of each rank, which are set before CUDA starts."""

    def python(self, config: BackendConfig) -> str | None:
        """The interpreter that the whole job must run under, if that is not this one."""
        return None

    def estimate_memory(self, config: BackendConfig, spec: ModelSpec, work: Workload) -> MemoryEstimate:
        """For one rank. The default is that of the torch trainer."""
        from relax_backends.memory import trainer_estimate

        return trainer_estimate(spec, config, work)

    def fit_memory(self, config: BackendConfig, spec: ModelSpec, work: Workload, available: int) -> BackendConfig:
        """The config with any unset memory settings chosen, for ranks that each have `available` bytes."""
        return config

    @abstractmethod
    def open(
        self, config: BackendConfig, spec: ModelSpec, *, ranks: int, updates: int, policy: Callable[[], Policy]
    ) -> Trainer:
        """`updates` is the length of the learning-rate schedule. `policy` loads the model that an engine may share."""

    def open_frozen(self, config: BackendConfig, spec: ModelSpec) -> LogProbModel:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class EngineContext:
    work: Workload
    threads: int
    shares_gpus: bool
    """The trainer uses the same GPUs, so the engine must free them when it sleeps."""
    url: str | None = None
    policy: Callable[[], Policy] | None = None
    """Loads the trainer's own model. It is None on Ray, where the engine has a process to itself."""


class RolloutBackend(Backend):
    runs_servers: bool = False
    """The weights go to other programs: on the CPU, with adapters merged, and with a probe to confirm them by."""
    attaches: bool = False
    """`open` uses the running server at `context.url`, if there is one."""

    def implied_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    def sampling_mask_refusal(self, given: Mapping[str, Any]) -> str | None:
        """Why, with these settings, the engine cannot return sampling masks, or None if it can."""
        return f"the {self.name} engine returns no sampling masks"

    def gpus_per_engine(self, config: BackendConfig) -> int:
        return 1

    def memory_asleep(self, spec: ModelSpec) -> int:
        """The bytes that an engine keeps on a GPU while a trainer uses it."""
        return 0

    def model_shards(self, config: BackendConfig) -> int:
        """How many GPUs one copy of the model is split over."""
        return 1

    def media_refusal(self, spec: ModelSpec) -> str | None:
        """Why the engine cannot be given the media that this model reads, or None if it can."""
        return None

    def urls(self, config: BackendConfig) -> Sequence[str]:
        """Servers that are already running, one for each engine."""
        return ()

    @abstractmethod
    def open(self, config: BackendConfig, spec: ModelSpec, context: EngineContext) -> Engine:
        """If the engine has a `check` method, each heartbeat calls it."""
