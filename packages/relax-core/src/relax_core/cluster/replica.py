"""The Serve replica that hosts one role."""

from __future__ import annotations

import asyncio
import os
import pickle
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TextIO

import psutil
import ray

from relax_core.cluster.loop import adopt_running_loop
from relax_core.cluster.outcome import Outcome
from relax_core.cluster.stacks import Whereabouts, own_stacks
from relax_core.cluster.tree import Call, merged
from relax_core.device import on_device
from relax_core.errors import ServiceLostError
from relax_core.imports import importing_torch

if TYPE_CHECKING:
    from relax_core.cluster.runtime import RayRuntime

_EARLY_CANCEL_SECONDS = 300
"""How long a cancellation that arrived before its call is remembered."""


class Replica:
    """Starts empty: Serve would retry a constructor that fails, and would rebuild a dead role with its state lost."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._role: object | None = None
        self._calls: dict[str, tuple[str, asyncio.Task[Outcome]]] = {}
        """The method and the task of each open call, by its id."""
        self._cancelled_early: set[str] = set()
        # Ray flushes every write, so its log monitor could read half a line and forward it as a whole one.
        sys.stdout, sys.stderr = _line_buffered(sys.stdout), _line_buffered(sys.stderr)

    async def identify(self) -> tuple[str, int, float, str]:
        context = ray.get_runtime_context()
        gpus = ",".join(context.get_accelerator_ids().get("GPU", ()))
        return context.get_node_id(), os.getpid(), psutil.Process().create_time(), gpus

    async def build(
        self,
        runtime: RayRuntime,
        factory: bytes,
        import_path: list[str],
        folder: str,
        borrowed_gpus: str,
        inherited: dict[str, str],
    ) -> Outcome:
        self._runtime = runtime

        async def build_role() -> None:
            if borrowed_gpus:  # Before any import can start CUDA, which reads this once.
                os.environ["CUDA_VISIBLE_DEVICES"] = borrowed_gpus
            os.environ.update({name: value for name, value in inherited.items() if name not in os.environ})
            sys.path.extend(entry for entry in import_path if entry not in sys.path)
            with suppress(OSError):  # Another machine may not have the driver's folder.
                os.chdir(folder)
            adopt_running_loop()
            self._role = await on_device(_built, factory)

        return await _outcome(build_role)

    async def call(self, call: Call, others: Sequence[str]) -> list[Outcome]:
        """This role's outcome, and then those of the `others`, to which it relays the call."""
        own = self._call_role(call)
        return await (merged(call, [own, self._runtime.relay(call, others)]) if others else own)

    async def cancel(self, call_id: str) -> None:
        """Returns once the method has cleaned up."""
        if call_id in self._calls:
            (task := self._calls[call_id][1]).cancel()
            await asyncio.wait([task])
        else:  # It may have overtaken its call, or have come just after its end.
            self._cancelled_early.add(call_id)
            asyncio.get_running_loop().call_later(_EARLY_CANCEL_SECONDS, self._cancelled_early.discard, call_id)

    async def close(self) -> Outcome:
        role, self._role = self._role, None
        close = getattr(role, "close", None)
        return await _outcome(close) if close else Outcome.of_value(None)

    async def wait_forever(self) -> None:
        """Never returns, so the call fails exactly when the process dies."""
        await asyncio.Event().wait()

    async def whereabouts(self) -> Whereabouts:
        serving = sorted({method for method, _ in self._calls.values()} - {"heartbeat"})
        return Whereabouts(own_stacks(), serving, self._runtime.open_calls())

    async def _call_role(self, call: Call) -> list[Outcome]:
        async def work() -> object:
            if call.id in self._cancelled_early:
                raise asyncio.CancelledError
            if self._role is None:
                raise ServiceLostError(f"{self._name} is not running", (self._name,))
            return await getattr(self._role, call.method)(*pickle.loads(call.args))

        self._calls[call.id] = call.method, (task := asyncio.create_task(_outcome(work)))
        task.add_done_callback(lambda _: self._calls.pop(call.id))
        await asyncio.wait([task])
        return [Outcome.of_error(asyncio.CancelledError()) if task.cancelled() else task.result()]


def _line_buffered(stream: TextIO) -> TextIO:
    return open(stream.fileno(), "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)


def _built(factory: bytes) -> object:
    with importing_torch():  # Unpickling imports the role's modules, which takes seconds.
        build = pickle.loads(factory)
    return build()


async def _outcome(work: Callable[[], Awaitable[object]]) -> Outcome:
    try:
        return Outcome.of_value(await work())
    except BaseException as error:
        return Outcome.of_error(error)
