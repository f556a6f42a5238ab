"""The embedded column: every role in this process, with trainer and engine on one copy of the weights."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

import torch

from relax_app.backends import open_frozen, open_sglang, open_teacher
from relax_app.models import model_for
from relax_app.plan import Plan
from relax_app.role_builders import (
    build_actor,
    build_actor_fwd,
    build_advantages,
    build_critic,
    build_genrm,
    build_reference,
    build_rollout,
    policy_updates,
)
from relax_backends import (
    EmbeddedEngine,
    EngineConfig,
    Policy,
    TorchTrainer,
    TrainerConfig,
)
from relax_backends.hardware import GIB
from relax_backends.memory import cache_tokens
from relax_backends.trainer.checkpoint import Checkpoint
from relax_backends.trainer.export import merged_weights
from relax_backends.trainer.forward import TorchForward
from relax_core import Engine
from relax_core.controller import Controller
from relax_core.embedded.bus import MemoryBus
from relax_core.embedded.runtime import EmbeddedRuntime
from relax_core.embedded.weights import InProcessSync
from relax_core.roles.actor import Actor
from relax_core.roles.advantages import Advantages
from relax_core.roles.critic import Critic
from relax_core.roles.genrm import GenRM
from relax_core.roles.log_probs import ActorFwd, Reference, Teacher
from relax_core.roles.rollout import Rollout
from relax_core.seams.runtime import Runtime
from relax_core.seams.weights import NamedTensors, WeightSync
from relax_core.service import Service


def build_controller(plan: Plan, should_stop: Callable[[], bool] = lambda: False) -> Controller:
    """A run that only evaluates has no trainer. In its place, a role publishes whichever checkpoint is restored."""
    runtime = EmbeddedRuntime()
    roles = _EmbeddedRoles(plan, runtime)
    names = plan.roles if plan.config.trains else [*plan.roles, "saved_weights"]
    return Controller([Service(name, getattr(roles, name), runtime) for name in names], roles.bus, should_stop)


class _SavedWeights:
    def __init__(self, sync: WeightSync, read: Callable[[Path], NamedTensors]) -> None:
        self._sync, self._read = sync, read

    async def load(self, directory: Path) -> None:
        self._directory = directory

    async def publish(self, version: int) -> None:
        await self._sync.publish(version, partial(self._read, self._directory))


class _EmbeddedRoles:
    """A factory for each role, under the role's name."""

    def __init__(self, plan: Plan, runtime: Runtime) -> None:
        self.bus, self._runtime = MemoryBus(), runtime
        self._sync = InProcessSync()
        self._plan, self._config = plan, plan.config
        self._training = TrainerConfig.part_of(plan.config)

    def rollout(self) -> Rollout:
        if self._config.rollout_backend == "sglang":
            engine = self._sglang()
        else:
            engine = EmbeddedEngine(self._policy, EngineConfig.part_of(self._config))
        self._sync.subscribe("rollout", engine)
        return build_rollout(self._plan, engine, self.bus, self._runtime)

    def genrm(self) -> GenRM:
        assert self._plan.models.judge is not None
        return build_genrm(self._config, self._plan.models.judge)

    def reference(self) -> Reference:
        spec = self._plan.models.reference
        model = open_frozen(self._config, spec) if spec else self._trainer.base()
        return build_reference(self._config, model, self.bus)

    def teacher(self) -> Teacher:
        return Teacher(model=open_teacher(self._config, self._plan.models.teacher or self._plan.model), bus=self.bus)

    def critic(self) -> Critic:
        assert self._plan.models.critic is not None
        return build_critic(self._config, self._plan.models.critic, self._plan.steps, self.bus)[0]

    def advantages(self) -> Advantages:
        return build_advantages(self._config, self.bus)

    def actor_fwd(self) -> ActorFwd:
        return build_actor_fwd(self._config, TorchForward(self._policy, self._training), self.bus)

    def actor(self) -> Actor:
        return build_actor(self._config, self._plan.model, self._trainer, self.bus, self._sync)

    def saved_weights(self) -> _SavedWeights:
        if self._plan.model.lora and self._config.rollout_backend == "sglang":
            return _SavedWeights(self._sync, partial(merged_weights, self._plan.model))
        return _SavedWeights(self._sync, lambda directory: Checkpoint(directory).weights())

    def _sglang(self) -> Engine:
        config, spec = self._config, model_for("rollout", self._config)
        shares_gpus = config.trains and spec.device.type == "cuda"
        if shares_gpus:  # Left to itself, SGLang would fill the GPU before the trainer has loaded.
            budget = cache_tokens(spec, config) * spec.cache_bytes_per_token / GIB
            config = config.model_copy(update={"kv_cache_gib": budget})
        url, threads = next(iter(config.sglang_urls), None), torch.get_num_threads()
        return open_sglang(config, spec, self._plan.work, url=url, shares_gpus=shares_gpus, threads=threads)

    @cached_property
    def _trainer(self) -> TorchTrainer:
        return TorchTrainer(self._policy, self._training, policy_updates(self._config, self._plan.steps))

    @cached_property
    def _policy(self) -> Policy:
        return Policy(self._plan.model, trainable=self._config.trains)
