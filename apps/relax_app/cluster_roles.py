"""The factories that build each process of a run on Ray. They are pickled, and called where the role will live."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from transformers.utils.logging import disable_progress_bar

from relax_app.backends import open_frozen, open_sglang, open_teacher, open_trainer, rank_memory
from relax_app.config import TrainConfig
from relax_app.hosts import FollowerBus, Host, OldPolicyHost, RolloutHost, Sleeper, TrainerHost
from relax_app.models import model_for
from relax_app.plan import make_plan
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
from relax_backends import EmbeddedEngine, EngineConfig, Policy, TorchTrainer, TrainerConfig
from relax_backends.memory import Workload, check_engine_memory, check_trainer_memory
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.forward import TorchForward
from relax_backends.weight_sync import DcsSync
from relax_core import Engine, Trainer
from relax_core.cluster.loop import role_loop
from relax_core.layout import Layout
from relax_core.plugins import import_module
from relax_core.roles.log_probs import Teacher
from relax_core.seams.bus import SampleBus
from relax_core.seams.runtime import Runtime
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
        return RolloutHost(build_rollout(make_plan(self.config, self.reward), router, self.bus, self.runtime), router)

    def engine(self, name: str, url: str | None) -> ServedEngine:
        config, spec, sync = self.config, self._model_for("rollout"), self._sync()
        checks = [sync.check]
        engine: Engine
        if config.rollout_backend == "sglang":
            threads, shares_gpus = self.threads["rollout"], self.layout.shares_gpus
            engine = sglang = open_sglang(config, spec, self.work, url=url, shares_gpus=shares_gpus, threads=threads)
            checks.append(sglang.check)
        else:
            check_engine_memory(spec, settings := EngineConfig.part_of(config), self.work)
            engine = EmbeddedEngine(Policy(spec), settings)
        served = ServedEngine(engine, checks=checks, on_close=sync.close)
        sync.subscribe(name, served, loop=role_loop())
        return served

    def genrm(self) -> Host:
        return Host(build_genrm(self.config, self._model_for("genrm")))

    def reference(self) -> Host:
        return Host(build_reference(self.config, open_frozen(self.config, self._model_for("reference")), self.bus))

    def teacher(self) -> Host:
        return Host(Teacher(model=open_teacher(self.config, self._model_for("teacher")), bus=self.bus))

    def critic(self) -> Host:
        return Host(build_critic(self.config, self._model_for("critic"), self.steps, self.bus)[0])

    def advantages(self) -> Host:
        return Host(build_advantages(self.config, self.bus))

    def actor_fwd(self) -> OldPolicyHost:
        policy, sync = Policy(self._model_for("actor_fwd")), self._sync()
        role = build_actor_fwd(self.config, TorchForward(policy, TrainerConfig.part_of(self.config)), self.bus)
        host = OldPolicyHost(role, policy, sync)
        sync.subscribe("actor_fwd", host, loop=role_loop())
        return host

    def actor(self, rank: Rank) -> TrainerHost:
        config, is_megatron = self.config, self.config.train_backend == "megatron"
        if is_megatron:  # Before CUDA starts. Megatron's overlap of products and collectives relies on one queue.
            os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        spec = self._model_for("actor")
        check_trainer_memory(spec, config, self.work, rank_memory(config, spec, self.work))
        if is_megatron or rank.count > 1:
            backend = "nccl" if spec.device.type == "cuda" else "gloo"
            timeout = config.service_start_timeout
            join_process_group(self.coordinator, rank.group, rank.index, rank.count, backend=backend, timeout=timeout)
        trainer = open_trainer(config, spec, rank.count, policy_updates(config, self.steps))
        bus = cast(SampleBus, FollowerBus(self.bus, rank.index)) if rank.index else self.bus
        before, models = ([], []) if config.fully_async else self._beside_trainer(trainer, bus, rank.index == 0)
        sync = self._sync(leader=rank.index == 0)
        offloaded = [model for model in [trainer, *models] if config.offload_train and isinstance(model, Sleeper)]
        return TrainerHost(before, build_actor(config, spec, trainer, bus, sync), sync, offloaded)

    def _beside_trainer(self, trainer: Trainer, bus: SampleBus, is_first: bool) -> tuple[list[Any], list[object]]:
        """The roles that share a rank's process, in their order, and the models that they add."""
        config, needed, is_megatron = self.config, self.needed, self.config.train_backend == "megatron"
        roles: list[Any] = []
        models: list[Any] = []
        if "reference" in needed and config.refers_to_base_weights:
            roles.append(build_reference(config, cast(TorchTrainer, trainer).base(), bus))
        elif "reference" in needed and (is_first or is_megatron):
            models.append(open_frozen(config, self._model_for("reference", "actor"), over_megatrons_ranks=is_megatron))
            roles.append(build_reference(config, models[-1], bus))
        if "teacher" in needed and (is_first or (is_megatron and config.opd_teacher_load)):
            models.append(open_teacher(config, self._model_for("teacher", "actor"), over_megatrons_ranks=is_megatron))
            roles.append(Teacher(model=models[-1], bus=bus))
        if "critic" in needed and is_first:
            critic, its_trainer = build_critic(config, self._model_for("critic", "actor"), self.steps, bus)
            roles.append(critic)
            models.append(its_trainer)
        if "advantages" in needed and is_first:
            roles.append(build_advantages(config, bus))
        if "actor_fwd" in needed:
            roles.append(build_actor_fwd(config, trainer, bus))
        return roles, models

    def _model_for(self, role: str, place: str | None = None) -> ModelSpec:
        """`place` is the role whose process this is, if that is another."""
        disable_progress_bar()
        for plugin in self.config.plugins:
            import_module(plugin)
        torch.set_num_threads(self.threads[place or role])
        return model_for(role, self.config, "cuda" if self.layout.roles[place or role].placement.gpus else "cpu")

    def _sync(self, *, leader: bool = True) -> DcsSync:
        config, roles = self.config, self.layout.roles
        # NCCL needs a GPU of its own for each process of a group, and SGLang's are its servers'.
        on_own_gpus = (
            config.rollout_backend == "embedded"
            and not self.layout.shares_gpus
            and all(roles[role].gpus for role in ("actor", "rollout", "actor_fwd") if role in roles)
        )
        return DcsSync(
            self.coordinator,
            backend="nccl" if on_own_gpus else "gloo",
            bucket_bytes=config.update_weight_buffer_size,
            delta=config.delta_sync,
            timeout=config.sync_timeout,
            leader=leader,
        )
