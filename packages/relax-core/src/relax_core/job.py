"""A training job: a task, its models and a number of steps, in one process or on Ray."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from relax_core.checkpoint_folder import CheckpointFolder
from relax_core.components import Backends, Task
from relax_core.controller import Controller, Schedule
from relax_core.curriculum.curriculum import check_sampler
from relax_core.embedded.bus import MemoryBus
from relax_core.embedded.runtime import EmbeddedRuntime
from relax_core.errors import InputError
from relax_core.job_config import JobConfig
from relax_core.metrics import Metrics
from relax_core.pipeline import Pacing
from relax_core.roles.role import RoleContext
from relax_core.seams.engine import Engine
from relax_core.service import Service

if TYPE_CHECKING:
    from relax_core.cluster.assembly import EnginePool
    from relax_core.cluster.session import Cluster

logger = logging.getLogger(__name__)


class Launch(Protocol):
    def __call__(
        self, folder: Path, should_stop: Callable[[], bool], on_status: Callable[[dict[str, Any]], None], /
    ) -> AbstractAsyncContextManager[Controller]:
        """Start the roles. A run on Ray writes `trace.json` to `folder`, and calls `on_status` every second."""


@dataclass(frozen=True)
class Job:
    task: Task
    backends: Backends
    steps: int
    engine_pool: type[EnginePool] | None = None
    """For a run on Ray: `relax_rollout.EnginePool`."""

    def __post_init__(self) -> None:
        config = self.config
        if not config.trains:
            return
        if config.is_offline:
            pass
        elif "critic" in config.role_names:
            if config.num_critic_only_steps >= self.steps:
                logger.warning(
                    "All %d steps are within --num-critic-only-steps, so the policy will not change.", self.steps
                )
        elif config.n_samples_per_prompt == 1 and config.has_built_in_algorithm and not config.distills:
            if not config.algorithm.token_returns:
                raise InputError(
                    f"n_samples_per_prompt: in {config.advantage_estimator} a group of one has advantage 0, so the "
                    "reward would teach nothing. Raise it, or use --advantage-estimator ppo or reinforce_plus_plus."
                )
            if config.rollout_batch_size == 1 and config.normalize_advantages:
                raise InputError(
                    f"rollout_batch_size: {config.advantage_estimator} compares the responses of a step, and with "
                    "only one the reward would teach nothing. Raise it, or --n-samples-per-prompt."
                )
        if config.moves_reference and (config.ref_update_interval or 0) >= self.steps:
            logger.warning(
                "All %d steps are within --ref-update-interval, so the reference will not move.", self.steps
            )
        check_sampler(config)
        if config.layout and not self.engine_pool:
            raise InputError("resource: a job on Ray needs engine_pool=relax_rollout.EnginePool.")

    @property
    def config(self) -> JobConfig:
        return self.task.config

    @property
    def identity(self) -> dict[str, str | None]:
        """What a resumed run must share with the run that it continues."""
        return {**self.backends.identity, **self.task.identity}

    @property
    def schedule(self) -> Schedule:
        eval_first, interval = not self.config.skip_eval_before_train, self.config.eval_interval
        return Schedule(steps=self.steps, eval_first=eval_first, eval_interval=interval)

    async def train(self, folder: Path | str, *, save_interval: int = 10) -> dict[int, Metrics]:
        """Train and evaluate, from the last checkpoint in `folder` if it has one. Returns every step's metrics."""
        folder = Path(folder)
        checkpoints = CheckpointFolder(folder, self.identity, save_interval)
        state, checkpoint = checkpoints.rewind()
        if state.step > self.steps:
            raise InputError(f"{folder} is already at step {state.step}, past {self.steps}. Ask for more steps.")
        with self.launcher(folder) as launch:
            folder.mkdir(parents=True, exist_ok=True)
            async with launch(folder, lambda: False, lambda _: None) as controller:
                await controller.restore(state, checkpoint)
                await controller.train(state, self.schedule, checkpoints)
        return checkpoints.metrics

    @asynccontextmanager
    async def running(self, should_stop: Callable[[], bool] = lambda: False) -> AsyncIterator[Controller]:
        """Start the roles in this process, for a loop of your own over `Controller.step` and `evaluate`."""
        if self.config.layout:
            raise InputError("resource: a job on Ray starts through `Job.train` or `Job.launcher`.")
        bus, runtime, models = MemoryBus(), EmbeddedRuntime(), self.backends.in_process(self.steps)

        def open_engine() -> Engine:
            models.subscribe("rollout", engine := models.policy_engine())
            return engine

        context = RoleContext(self.config, self.steps, bus, runtime, models, lambda: self.task, open_engine)
        services = {role: Service(role.name, partial(role.build, context), runtime) for role in self.config.roles}
        async with Controller(
            services, bus, self.config, should_stop, pacing=Pacing.in_process(self.config)
        ).running() as controller:
            yield controller

    @contextmanager
    def launcher(
        self, save: Path, load: Path | None = None, worker_config: JobConfig | None = None
    ) -> Iterator[Launch]:
        """Join the cluster, if there is one, and check that it suits the job before anything is written.

        `worker_config` is the job's config with paths that hold in any working directory.
        """
        with self.joined(save, load) as cluster:
            yield self.launch_on(cluster, worker_config)

    @contextmanager
    def joined(self, save: Path, load: Path | None = None) -> Iterator[Cluster | None]:
        """The first half of `launcher`, for a caller that writes the job's model once the checks have passed."""
        if not self.config.layout:
            yield None
            return
        from relax_core.cluster.checks import check_cluster_settings

        check_cluster_settings(self.config)
        from relax_core.cluster.assembly import joined_cluster
        from relax_core.cluster.node_memory import check_host_memory

        with joined_cluster(self.config, save, load) as cluster:
            check_host_memory(self.config.layout, cluster, getattr(self.backends, "host_memory", {}))
            yield cluster

    def launch_on(self, cluster: Cluster | None, worker_config: JobConfig | None = None) -> Launch:
        if cluster is None:
            return lambda _folder, should_stop, _on_status: self.running(should_stop)
        from relax_core.cluster.assembly import running_on

        return partial(running_on, cluster, self, worker_config or self.config)
