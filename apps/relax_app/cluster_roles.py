"""The factories that build each process of a run on Ray. They are pickled, and called where the role will live."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from transformers.utils.logging import disable_progress_bar

from relax_app.config import TrainConfig
from relax_app.hosts import FollowerBus, Host, OldPolicyHost, RolloutHost, TrainerHost
from relax_app.plan import make_plan
from relax_app.wiring import build_rollout
from relax_backends import (
    EmbeddedEngine,
    EngineConfig,
    ModelConfig,
    Policy,
    ShardedTrainer,
    TorchTrainer,
    TrainerConfig,
    inspect_model,
)
from relax_backends.memory import Workload, check_engine_memory, check_trainer_memory
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.forward import TorchForward
from relax_backends.weight_sync import DcsSync
from relax_core import AlgorithmConfig, RolloutConfig, Runtime, SampleBus
from relax_core.cluster.loop import role_loop
from relax_core.layout import Layout
from relax_core.plugins import import_module
from relax_core.roles.actor import Actor
from relax_core.roles.advantages import Advantages
from relax_core.roles.log_probs import ActorFwd, Reference
from relax_core.service import Rank
from relax_dcs import Address, join_process_group
from relax_rollout.engines.router import Router
from relax_rollout.engines.served import ServedEngine


@dataclass(frozen=True, kw_only=True)
class ClusterRoles:
    """`config` has absolute paths. Each process reads the model, and the Rollout role the data, for itself."""

    config: TrainConfig
    reward: Callable[..., Any] | None
    needed: list[str]
    steps: int
    work: Workload
    layout: Layout
    threads: Mapping[str, int]
    runtime: Runtime
    bus: SampleBus
    coordinator: Address

    def rollout(self) -> RolloutHost:
        router = Router(self.runtime.call)
        return RolloutHost(build_rollout(make_plan(self.config, self.reward), router, self.bus), router)

    def engine(self, name: str) -> ServedEngine:
        spec, settings, sync = self._model_for("rollout"), EngineConfig.part_of(self.config), self._sync()
        check_engine_memory(spec, settings, self.work)
        served = ServedEngine(EmbeddedEngine(Policy(spec), settings), check=sync.check, on_close=sync.close)
        sync.subscribe(name, served, loop=role_loop())
        return served

    def reference(self) -> Host:
        return Host(self._reference("reference", self.bus))

    def advantages(self) -> Host:
        return Host(self._advantages(self.bus))

    def actor_fwd(self) -> OldPolicyHost:
        policy, sync = Policy(self._model_for("actor_fwd")), self._sync()
        role = self._actor_fwd(TorchForward(policy, TrainerConfig.part_of(self.config)), self.bus)
        host = OldPolicyHost(role, policy, sync)
        sync.subscribe("actor_fwd", host, loop=role_loop())
        return host

    def actor(self, rank: Rank) -> TrainerHost:
        config, spec, training = self.config, self._model_for("actor"), TrainerConfig.part_of(self.config)
        check_trainer_memory(spec, training, replace(self.work, reference=None) if config.fully_async else self.work)
        updates = self.steps * config.updates_per_step
        trainer: TorchTrainer | ShardedTrainer
        if rank.count == 1:
            trainer = TorchTrainer(Policy(spec, trainable=True), training, updates)
        else:
            backend = "nccl" if spec.device.type == "cuda" else "gloo"
            timeout = config.service_start_timeout
            join_process_group(self.coordinator, rank.group, rank.index, rank.count, backend=backend, timeout=timeout)
            trainer = ShardedTrainer(spec, training, updates)
        bus = cast(SampleBus, FollowerBus(self.bus, rank.index)) if rank.index else self.bus
        sharing = {} if config.fully_async else dict.fromkeys(self.needed)
        before: list[Any] = []
        if rank.index == 0 and "reference" in sharing:
            before.append(self._reference("actor", bus))
        if rank.index == 0 and "advantages" in sharing:
            before.append(self._advantages(bus))
        if "actor_fwd" in sharing:
            before.append(self._actor_fwd(trainer, bus))
        sync = self._sync(leader=rank.index == 0)
        actor = Actor(
            AlgorithmConfig.part_of(config), RolloutConfig.part_of(config), trainer=trainer, bus=bus, sync=sync
        )
        return TrainerHost(before, actor, trainer, sync, config.offload_train)

    def _reference(self, place: str, bus: SampleBus) -> Reference:
        policy = Policy(self._model_for(place, reference=bool(self.config.ref_load)))
        model = TorchForward(policy, TrainerConfig.part_of(self.config))
        return Reference(model=model, bus=bus, temperature=self.config.rollout_temperature)

    def _advantages(self, bus: SampleBus) -> Advantages:
        config = self.config
        return Advantages(AlgorithmConfig.part_of(config), bus=bus, max_response_len=config.rollout_max_response_len)

    def _actor_fwd(self, model: Any, bus: SampleBus) -> ActorFwd:
        config = self.config
        return ActorFwd(AlgorithmConfig.part_of(config), model=model, bus=bus, temperature=config.rollout_temperature)

    def _model_for(self, place: str, *, reference: bool = False) -> ModelSpec:
        disable_progress_bar()
        for plugin in self.config.plugins:
            import_module(plugin)
        torch.set_num_threads(self.threads[place])
        device = "cuda" if self.layout.roles[place].placement.gpus else "cpu"
        settings = ModelConfig.part_of(self.config).model_copy(update={"device": device})
        return inspect_model(settings, reference=reference)

    def _sync(self, *, leader: bool = True) -> DcsSync:
        config, roles = self.config, self.layout.roles
        # NCCL needs a GPU of its own for each process of a group.
        on_own_gpus = all(
            roles[role].placement.gpus == 1 for role in ("actor", "rollout", "actor_fwd") if role in roles
        )
        return DcsSync(
            self.coordinator,
            backend="nccl" if on_own_gpus else "gloo",
            bucket_bytes=config.update_weight_buffer_size,
            delta=config.delta_sync,
            timeout=config.sync_timeout,
            leader=leader,
        )
