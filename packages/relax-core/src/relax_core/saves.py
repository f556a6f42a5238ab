"""The driver's side of a save, which is written and committed while the next steps train."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, suppress
from pathlib import Path

from relax_core.curriculum.memory import CommittedMemory
from relax_core.roles.role import BackgroundSaver, Learner
from relax_core.service import together

logger = logging.getLogger(__name__)


class Saves:
    """At most one is under way. The `blocking` roles write their files before `save` returns."""

    def __init__(self, background: Sequence[BackgroundSaver], blocking: Sequence[Learner]) -> None:
        self._background, self._blocking = background, blocking
        self._committing: asyncio.Task[None] | None = None
        self._step = 0
        self._uncommitted: ExitStack | None = None
        self._failure: BaseException | None = None

    @asynccontextmanager
    async def finishing(self) -> AsyncIterator[None]:
        """No save outlives the block. If both fail, the block's error is the one to raise."""
        try:
            yield
            await self.wait()
        finally:
            await self.settle()

    async def save(
        self, step: int, checkpoint: AbstractContextManager[Path], memory: CommittedMemory, *, wait: bool
    ) -> None:
        """Return once training can no longer change the checkpoint, or with `wait`, once it is committed."""
        await self.wait()
        await self._discard()
        self._step, self._uncommitted = step, (stack := ExitStack())
        try:
            directory = stack.enter_context(checkpoint).absolute()
            # A save that is waited for needs no copy of the weights.
            begun = [role.save(directory) if wait else role.begin_save(directory) for role in self._background]
            await together([*begun, *(role.save(directory) for role in self._blocking)])
            await asyncio.to_thread(memory.save, directory)
        except BaseException as error:
            self._failure = error
            raise
        self._committing = asyncio.create_task(self._commit(stack, () if wait else self._background))
        if wait:
            await self.wait()

    async def check(self) -> None:
        """Raise the error of a save that has failed, without waiting for one that is under way."""
        if self._committing and self._committing.done():
            await self.wait()

    async def wait(self) -> None:
        """Wait until the save under way is committed, or raise its error. An error is raised only once."""
        if committing := self._committing:
            await asyncio.wait([committing])  # Unlike a plain await, this leaves it running if we are cancelled.
            self._committing = None
            committing.result()

    async def settle(self) -> None:
        """Leave the save under way committed, or else removed. Any lost role must have been restarted or given up."""
        try:
            await self.wait()
        except Exception as error:
            logger.warning("Step %d could not be saved: %s", self._step, error)
        await self._discard()

    async def _commit(self, stack: ExitStack, writing: Sequence[BackgroundSaver]) -> None:
        try:
            await together(role.finish_save() for role in writing)
        except BaseException as error:
            self._failure = error
            raise
        self._uncommitted = None
        # The commit reads every file for its checksum, and heartbeats must go on meanwhile.
        await asyncio.to_thread(stack.close)

    async def _discard(self) -> None:
        """Remove a failed save's files. One rank's failure does not stop the others, so they must end first."""
        (stack, failure), self._uncommitted, self._failure = (self._uncommitted, self._failure), None, None
        if stack is None or failure is None:
            return
        await asyncio.gather(*(role.abandon_save() for role in self._background), return_exceptions=True)
        with suppress(OSError):  # What a lost rank still writes is removed by the next save or resume.
            await asyncio.to_thread(stack.__exit__, type(failure), failure, failure.__traceback__)
