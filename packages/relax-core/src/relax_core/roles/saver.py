"""A learner's side of a save: its state is copied to host memory, and a thread writes the copy."""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from relax_core.components import ModelLoader
from relax_core.device import on_device
from relax_core.errors import ServiceLostError
from relax_core.seams.trainer import Snapshot

logger = logging.getLogger(__name__)


class Saver:
    """Implements `BackgroundSaver`. Each of the `parts` has `save`, and may have `snapshot`.

    Without a snapshot, or without room for a copy of it, a part is written before `begin_save` returns.
    """

    def __init__(self, models: ModelLoader, parts: Sequence[Any], folder: str = "") -> None:
        self._parts, self._folder = parts, folder
        self._spare_memory = getattr(models, "spare_host_memory", lambda: 0)
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="save")
        self._writing: Future[None] | None = None
        self._has_explained = False

    async def save(self, directory: Path) -> None:
        await on_device(self._save, self._parts, directory / self._folder)

    async def begin_save(self, directory: Path) -> None:
        if type(self).save is Saver.save:
            await on_device(self._begin, directory / self._folder)
        else:  # A subclass may save more than its parts.
            await self.save(directory)
            self._writing = self._thread.submit(lambda: None)

    async def finish_save(self) -> None:
        if self._writing is None:
            raise ServiceLostError("The process that began the save is gone", ())
        await asyncio.wrap_future(self._writing)

    async def abandon_save(self) -> None:
        # Both threads take their work in order, so nothing is written once these return.
        await on_device(lambda: None)
        await asyncio.wrap_future(self._thread.submit(lambda: None))

    def _save(self, parts: Sequence[Any], directory: Path) -> None:
        for part in parts:
            directory.mkdir(parents=True, exist_ok=True)
            part.save(directory)

    def _begin(self, directory: Path) -> None:
        self._save([part for part in self._parts if not _has_snapshot(part)], directory)
        snapshots: list[Snapshot] = [s for part in self._parts if _has_snapshot(part) and (s := part.snapshot())]
        needed = sum(snapshot.nbytes for snapshot in snapshots)
        if needed and needed > self._spare_memory():
            if not self._has_explained:
                logger.info(
                    "Host memory has no room for a copy of %.1f GB, so training waits for saves.", needed / 1e9
                )
                self._has_explained = True
            _write(snapshots, directory)
        self._writing = self._thread.submit(_write, [snapshot.on_host() for snapshot in snapshots], directory)


def _write(snapshots: list[Snapshot], directory: Path) -> None:
    """This empties the list, so that each copy is freed as soon as it is written."""
    while snapshots:
        snapshots.pop(0).write(directory)


def _has_snapshot(part: object) -> bool:
    """A subclass or a wrapper with a `save` of its own may write more than the `snapshot` that it inherits."""
    for owner in (part, *type(part).__mro__):
        if found := {"save", "snapshot"} & getattr(owner, "__dict__", {}).keys():
            return "snapshot" in found
    return False
