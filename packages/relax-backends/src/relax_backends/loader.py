"""Loads the models of one process, for the roles that live in it. Both classes implement `relax_core.ModelLoader`."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import torch
from transformers.utils.logging import disable_progress_bar

from relax_backends.backend import EngineContext
from relax_backends.backend_config import BackendConfig
from relax_backends.engine.engine import EmbeddedEngine
from relax_backends.hardware import release_memory, total_memory
from relax_backends.host_memory import spare_host_memory
from relax_backends.memory import MemoryEstimate, Workload, check_trainer_memory, estimate_memory
from relax_backends.model.policy import Policy
from relax_backends.model.spec import ModelSpec
from relax_backends.models import Models, model_for
from relax_backends.moving_reference import CopyableTrainer, WeightCopy
from relax_backends.probe import with_probe, without_probe
from relax_backends.remote_teacher import RemoteTeacher
from relax_backends.trainer.checkpoint import Checkpoint
from relax_backends.trainer.critic import TorchCritic
from relax_backends.trainer.export import merged_weights
from relax_backends.trainer.forward import TorchForward
from relax_backends.trainer.trainer import TorchTrainer
from relax_backends.weight_sync import Copy, DcsSync
from relax_core import Engine, InProcessSync, LogProbModel, NamedTensors, Trainer, WeightReceiver, Worker, role_loop
from relax_dcs import Address, join_process_group


class Loader:
    """For a job in one process, where the trainer and an embedded engine share one copy of the weights."""

    def __init__(self, config: BackendConfig, work: Workload, steps: int, planned: Models | None = None) -> None:
        self._config, self._work, self._steps, self._planned = config, work, steps, planned
        self._sync: InProcessSync | DcsSync = InProcessSync()
        self._offloadable: list[Any] = []

    def spec(self, role: str) -> ModelSpec:
        return self._planned.spec(role) if self._planned else model_for(role, self._config)

    def trainer(self) -> Trainer:
        return self._trainer

    def critic(self) -> TorchCritic:
        config = self._config
        lr = config.lr if config.critic_lr is None else config.critic_lr
        training = config.with_derived(lr=lr, min_lr=min(lr, config.min_lr))
        critic = TorchCritic(self.spec("critic"), training, self._steps * config.updates_per_step)
        self._offloadable.append(critic)
        return critic

    def frozen(self, role: str) -> LogProbModel:
        config = self._config
        if role == "reference" and config.refers_to_base_weights:
            return cast(TorchTrainer, self._trainer).base()
        if role == "teacher" and config.opd_teacher_url:
            return RemoteTeacher(config.opd_teacher_url, timeout=config.sync_timeout)
        if not self.is_sharded(role):
            return TorchForward(Policy(self.spec(role)), config)
        model = config.trainer.open_frozen(config, self.spec(role))
        if hasattr(model, "sleep"):
            self._offloadable.append(model)
        return model

    def moving_reference(self) -> WeightCopy:
        return self._moving_reference

    def replica(self) -> "_Replica":
        """A job that only evaluates has one copy of the policy, which an embedded engine shares."""
        return _Replica(Policy(self.spec("actor_fwd")) if self._config.trains else self._policy, self._config)

    def policy_engine(self, url: str | None = None) -> Engine:
        config = self._config
        spec = model_for("rollout", config) if config.engine.runs_servers else self.spec("actor")
        context = EngineContext(
            work=self._work,
            threads=torch.get_num_threads(),
            shares_gpus=config.trains and spec.device.type == "cuda",
            url=next(iter(config.engine_urls), None),
            policy=lambda: self._policy,
        )
        return config.engine.open(config, spec, context)

    def frozen_engine(self, role: str) -> Engine:
        return EmbeddedEngine(Policy(self.spec(role)), self._config)

    def is_sharded(self, role: str) -> bool:
        config = self._config
        shares_trainer = role == "reference" and (config.refers_to_base_weights or config.moves_reference)
        if role in ("actor", "actor_fwd") or shares_trainer:
            return True
        is_frozen = role == "reference" or (role == "teacher" and not config.opd_teacher_url)
        return is_frozen and config.shards_frozen_models and not config.fully_async

    def subscribe(self, name: str, receiver: WeightReceiver) -> None:
        self._sync.subscribe(name, receiver)

    async def publish(self, version: int, checkpoint: Path | None = None) -> None:
        await self._sync.publish(version, self._whole_weights(checkpoint))

    def _whole_weights(self, checkpoint: Path | None) -> Callable[[], NamedTensors]:
        spec, to_servers = self._policy_spec, self._config.engine.runs_servers
        merges = spec.lora and to_servers
        weights: Callable[[], NamedTensors]
        if checkpoint:
            weights = partial(merged_weights, spec, checkpoint) if merges else Checkpoint(checkpoint, spec).weights
        else:
            weights = cast(TorchTrainer, self._trainer).merged_weights if merges else self._trainer.weights
        return weights if checkpoint else self._probed(weights)

    def _probed(self, weights: Callable[[], Any]) -> Callable[[], Any]:
        """A server may report success for weights that it ignored, so a probe of log-probs verifies each version."""
        if not self._config.engine.runs_servers:
            return weights
        return lambda: with_probe(weights(), self._trainer, self._policy_spec)

    def sleep(self) -> None:
        for model in self._offloadable if self._config.offload_train else ():
            model.sleep()
        if self._offloadable and self._config.takes_turns:
            release_memory(self._policy_spec.device)  # The engines may be other processes on the same GPU.

    def wake(self) -> None:
        for model in self._offloadable if self._config.offload_train else ():
            model.wake()

    def spare_host_memory(self) -> int:
        """The bytes that a save may hold in this process while training goes on."""
        return spare_host_memory(self._config, self._policy_spec.device, self._memory, self._work.ranks)

    def check(self) -> None:
        pass

    async def close(self) -> None:
        pass

    @cached_property
    def _policy_spec(self) -> ModelSpec:
        return self.spec("actor")

    @cached_property
    def _memory(self) -> MemoryEstimate:
        config, spec = self._config, self._policy_spec
        if config.layout:
            return config.trainer.estimate_memory(config, spec, self._work)
        return estimate_memory(spec, config, config, self._work)

    @cached_property
    def _policy(self) -> Policy:
        return Policy(self._policy_spec, trainable=self._config.trains)

    @cached_property
    def _moving_reference(self) -> WeightCopy:
        config, trainer = self._config, cast(CopyableTrainer, self._trainer)
        initial: LogProbModel | None = None
        if config.ref_load and config.shards_frozen_models:
            initial = config.trainer.open_frozen(config, self.spec("reference"))
        elif config.ref_load:
            initial = TorchForward(Policy(self.spec("reference")), config)
        self._offloadable.append(reference := WeightCopy(trainer, initial))
        return reference

    @cached_property
    def _trainer(self) -> Trainer:
        config = self._config
        updates = max(1, self._steps - config.num_critic_only_steps) * config.updates_per_step
        trainer = config.trainer.open(
            config, self._policy_spec, ranks=self._work.ranks, updates=updates, policy=lambda: self._policy
        )
        self._offloadable.append(trainer)
        return trainer


class WorkerLoader(Loader):
    """For one process of a run on Ray. It inspects the models for itself, and syncs weights over `relax-dcs`."""

    def __init__(
        self, config: BackendConfig, work: Workload, steps: int, coordinator: Address, worker: Worker
    ) -> None:
        super().__init__(config, work, steps)
        layout = config.layout  # This also imports the plugins, which may register a backend.
        assert layout is not None
        self._worker, self._shares_gpus = worker, layout.shares_gpus
        self._engine: Engine | None = None
        disable_progress_bar()
        if worker.threads:
            torch.set_num_threads(worker.threads)
        self._device = "cuda" if worker.has_gpu and torch.cuda.is_available() else "cpu"
        self._sync = self._dcs = DcsSync(
            coordinator,
            backend="nccl" if self._device == "cuda" else "gloo",
            bucket_bytes=config.update_weight_buffer_size,
            delta=config.delta_sync,
            timeout=config.sync_timeout,
            rank=worker.rank.index,
            world_size=worker.rank.count,
        )
        if worker.role == "actor":
            self._start_rank(coordinator)

    def spec(self, role: str) -> ModelSpec:
        return model_for(role, self._config, "cuda" if self._worker.has_gpu else "cpu")

    def policy_engine(self, url: str | None = None) -> Engine:
        threads = torch.get_num_threads()
        context = EngineContext(work=self._work, threads=threads, shares_gpus=self._shares_gpus, url=url)
        self._engine = self._config.engine.open(self._config, self.spec("rollout"), context)
        return self._engine

    def subscribe(self, name: str, receiver: WeightReceiver) -> None:
        self._dcs.subscribe(name, receiver, loop=role_loop(), device=self._device)

    async def publish(self, version: int, checkpoint: Path | None = None) -> None:
        config = self._config
        shards = None if checkpoint or self._policy_spec.lora else getattr(self._trainer, "shards", None)
        if shards is None:
            await self._dcs.publish(version, self._whole_weights(checkpoint))
            return
        # A late joiner can be served from the live weights if they stay in place until just before the next publish.
        are_moved = config.offload_train or config.moves_reference
        copy: Copy = "afterwards" if are_moved or config.is_offline or config.updates_per_step > 1 else "never"
        await self._dcs.publish(version, self._probed(shards), copy)

    def check(self) -> None:
        self._dcs.check()
        if check_engine := getattr(self._engine, "check", None):
            check_engine()

    async def close(self) -> None:
        await self._dcs.close()

    def _start_rank(self, coordinator: Address) -> None:
        """The trainer comes before the other models, which may be split over the process groups that it makes."""
        config, rank = self._config, self._worker.rank
        for name, value in config.trainer.environment.items():
            os.environ.setdefault(name, value)
        spec, work = self._policy_spec, self._work
        available = torch.tensor(total_memory(spec.device))
        if config.trainer.needs_cluster or rank.count > 1:
            backend, timeout = "nccl" if spec.device.type == "cuda" else "gloo", config.service_start_timeout
            join_process_group(coordinator, rank.group, rank.index, rank.count, backend=backend, timeout=timeout)
            # All ranks must pack alike, so they plan for the smallest device.
            torch.distributed.all_reduce(available := available.to(spec.device), torch.distributed.ReduceOp.MIN)
        if self._shares_gpus and spec.device.type == "cuda":
            work = replace(work, reserved=config.engine.memory_asleep(spec))
        self._config = config = config.trainer.fit_memory(config, spec, work, int(available))
        check_trainer_memory(spec, config, work, config.trainer.estimate_memory(config, spec, work))
        self.trainer()


class _Replica(TorchForward):
    _is_policy = True

    def load_weights(self, tensors: NamedTensors) -> None:
        self._policy.load_weights(without_probe(tensors))
