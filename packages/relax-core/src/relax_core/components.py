"""What the roles are built from. `relax-rollout` supplies the task, and `relax-backends` the models."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from relax_core.episode import Episode, Limits
from relax_core.sample import MediaKind, Prompt, Sample
from relax_core.seams.engine import Engine
from relax_core.seams.runtime import Runtime
from relax_core.seams.trainer import LogProbModel, MovingReference, PolicyReplica, Trainer, ValueTrainer
from relax_core.seams.weights import WeightReceiver
from relax_core.service import Rank

if TYPE_CHECKING:
    from relax_core.job_config import JobConfig


class PromptSource(Protocol):
    """If it also has `peek(index)`, which gives the prompt without its media, the prompt sampler reads that."""

    def draw(self, index: int) -> Prompt:
        """Prompt number `index` of an endless stream. The same index always gives the same prompt."""


class Scorer(Protocol):
    async def score(self, group: Sequence[Awaitable[Sample]]) -> list[Sample]:
        """Await one group's samples, which may still be generating, and return them in order with `reward` set.

        A reward that fails sets `error`, and leaves `reward` as None or as the user's penalty. Only the loss
        of a service, such as the judge, raises. A sample that an agent has scored keeps its reward.
        """

    async def close(self) -> None: ...


class GroupFilter(Protocol):
    def __call__(self, samples: Sequence[Sample]) -> str | None:
        """The reason to drop a group, given its scored samples, or None to keep it."""


class Agent(Protocol):
    @property
    def limits(self) -> Limits: ...

    async def play(self, episode: Episode) -> None:
        """Take the episode's turns. Many episodes are played at once, and any may be cancelled."""

    async def close(self) -> None: ...


class ModelSpecs(Protocol):
    def spec(self, role: str) -> Any:
        """A role's model without its weights, as a `relax_backends.ModelSpec`."""


class Task(Protocol):
    """The prompts, and how responses to them are produced and scored."""

    @property
    def config(self) -> JobConfig:
        """The job's settings, with the defaults that follow from the chat template."""

    @property
    def prompts(self) -> PromptSource | None: ...

    @property
    def eval_sets(self) -> Mapping[str, Sequence[Prompt]]:
        """The sets whose prompts the engine answers."""

    @property
    def held_out(self) -> Mapping[str, Sequence[Prompt]]:
        """In an offline run, the evaluation sets whose rows have `responses`."""

    @property
    def rewards(self) -> Scorer: ...

    @property
    def group_filter(self) -> GroupFilter | None: ...

    @property
    def agent(self) -> Agent | None: ...

    @property
    def trained_media(self) -> Collection[MediaKind]: ...

    @property
    def identity(self) -> Mapping[str, str | None]:
        """What a resumed run must share with the run that it continues."""

    def longest_samples(self) -> tuple[int, int]:
        """The most tokens, prompt included, in a sample for training and in one for evaluation."""

    def connect(self, runtime: Runtime) -> None:
        """Let the rewards call other roles, such as a judge."""

    def factory(self, config: Any) -> Callable[[ModelSpecs], Task]:
        """A function that can be pickled, and that loads the task again in another process."""


class ModelLoader(ModelSpecs, Protocol):
    """Loads the models of one process, and moves the policy's weights between them and other processes."""

    def trainer(self) -> Trainer:
        """The policy's. Every call returns the same one."""

    def critic(self) -> ValueTrainer: ...

    def frozen(self, role: str) -> LogProbModel: ...

    def moving_reference(self) -> MovingReference:
        """Under --ref-update-interval. Every call returns the same one."""

    def replica(self) -> PolicyReplica: ...

    def policy_engine(self, url: str | None = None) -> Engine:
        """`url` is that of a server that is already running."""

    def frozen_engine(self, role: str) -> Engine: ...

    def is_sharded(self, role: str) -> bool:
        """Whether every rank of the trainer holds a part of the role's model."""

    def subscribe(self, name: str, receiver: WeightReceiver) -> None: ...

    async def publish(self, version: int, checkpoint: Path | None = None) -> None:
        """Send the trainer's weights, or else a checkpoint's, and return once every subscriber has them."""

    def sleep(self) -> None:
        """Under --offload-train, move this process's models to host memory until `wake`."""

    def wake(self) -> None: ...

    def check(self) -> None:
        """Raise if an engine or the weight sync has failed."""

    async def close(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Worker:
    """One process of a run on Ray."""

    role: str
    has_gpu: bool = False
    threads: int | None = None
    rank: Rank = Rank(0, 1, "")  # noqa: RUF009


class Backends(Protocol):
    """A job's models, once they are known to suit its task and its memory.

    If it has `host_memory`, the bytes of one process of each role, every node of a cluster is checked against that.
    """

    @property
    def identity(self) -> Mapping[str, str]: ...

    def in_process(self, steps: int) -> ModelLoader: ...

    def on_cluster(
        self, config: Any, steps: int, host: str, token: str | None
    ) -> AbstractContextManager[Callable[[Worker], ModelLoader]]:
        """Run the weight sync's coordinator on `host`, and yield a function that can be pickled."""
