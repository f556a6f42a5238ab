"""How a role is declared."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, cast

from relax_core.errors import InputError, suggest
from relax_core.proxy import Proxy
from relax_core.sample import Group
from relax_core.seams.bus import read_step

if TYPE_CHECKING:
    from relax_core.components import ModelLoader, Task
    from relax_core.job_config import JobConfig
    from relax_core.metrics import Metrics
    from relax_core.seams.bus import SampleBus, SampleField
    from relax_core.seams.engine import Engine
    from relax_core.seams.runtime import Runtime
    from relax_core.service import Service

Calls = TypeVar("Calls", covariant=True)
StageCalls = TypeVar("StageCalls", bound="Stage", covariant=True)


class Stage(Protocol):
    async def process(self, step: int, /) -> Metrics | None:
        """Read the step's groups from the bus, and add the role's fields to them."""


class Learner(Stage, Protocol):
    async def learn(self, step: int, /) -> Metrics | None:
        """Called beside the Actor's update, once every stage has processed the step."""

    async def save(self, directory: Path, /) -> None:
        """`directory` is the step's checkpoint, which all the learners share."""

    async def load(self, directory: Path, /) -> None: ...


class BackgroundSaver(Protocol):
    """A learner whose files are written while it trains on."""

    async def save(self, directory: Path, /) -> None: ...

    async def begin_save(self, directory: Path, /) -> None:
        """Return once later training can no longer change what is saved."""

    async def finish_save(self) -> None:
        """Return once the files are written, or raise what stopped them."""

    async def abandon_save(self) -> None:
        """Return once nothing more will be written."""


@dataclass(frozen=True)
class RoleContext:
    """What a role is built from, in the process where it will live."""

    config: JobConfig
    steps: int
    bus: SampleBus
    runtime: Runtime
    models: ModelLoader
    task: Callable[[], Task]
    engine: Callable[[], Engine]
    """Opens what the policy is sampled from: an engine in this process, or the router of a cluster's."""
    rank: int = 0
    """Which of the role's processes this is."""

    async def read_step(self, role: str, step: int) -> list[Group]:
        """All of a step's groups, once they have the fields that the stage of this name `reads`."""
        stages = {each.name: each for each in self.config.roles if isinstance(each, StageRole)}
        if role not in stages:
            raise InputError(f"The run has no stage '{role}'. {suggest(role, stages)}")
        return await read_step(self.bus, step, role, stages[role].reads(self.config))


@dataclass(frozen=True, kw_only=True, eq=False)
class Role(Generic[Calls]):
    """A role with a process of its own. A run has it if its `model_setting` is set, or if it has none."""

    name: str
    build: Callable[[RoleContext], Calls]
    """The async methods of its result are the role's calls. `heartbeat` and `close` are used if it has them."""
    model_setting: str | None = None
    """The setting that names the role's model. Where that is unset, the role gets the policy's."""

    def client(self, service: Service) -> Calls:
        """For the driver. `service` is the role's own, or that of the role whose processes it shares."""
        return cast(Calls, Proxy(service.call, None if service.name == self.name else self.name))

    async def call_all(self, service: Service, method: str, *args: Any) -> list[Any]:
        """The results of all the service's processes, where `client` gives the first's."""
        return await service.call_all(method if service.name == self.name else f"{self.name}.{method}", *args)

    def connect(self, runtime: Runtime) -> Calls:
        """For another role."""
        return cast(Calls, Proxy(partial(runtime.call, self.name)))


@dataclass(frozen=True, kw_only=True, eq=False)
class StageRole(Role[StageCalls]):
    """A role that works on each step's samples before the Actor does, in the Actor's processes unless fully async.

    A run has it if another role reads a field that it writes, or if it writes none.
    """

    reads: Callable[[JobConfig], Collection[SampleField]] = lambda _: ()
    writes: tuple[SampleField, ...] = ()
    streams: bool = False
    """Its results do not depend on weights that are being trained, so it may work on later steps as they arrive."""
    has_model: bool = True
    """Without one it needs no GPU, and no share of the cores."""
    splits: bool = False
    """Its groups can be shared out, among replicas or the trainer's ranks. Only built-in stages know how."""
    needs_trainer: bool = False
    """It stays in the Actor's processes even when the run is fully async."""


@dataclass(frozen=True, kw_only=True, eq=False)
class LearnerRole(StageRole[Learner]):
    """A stage with weights of its own, which are saved and restored with the Actor's."""

    @property
    def saves_in_background(self) -> bool:
        """Whether `build` is the class of a `BackgroundSaver`."""
        return hasattr(self.build, "begin_save")
