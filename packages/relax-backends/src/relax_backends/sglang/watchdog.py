"""A watchdog that detects a dead or frozen server, and fails every call that waits for it."""

import asyncio
import threading
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

from relax_backends.sglang.api import call_blocking
from relax_backends.sglang.deployment import Deployment
from relax_core import RunError, ServiceLostError

Result = TypeVar("Result")

_PING_SECONDS = 2.0
_PROCESS_SECONDS = 0.25
_FROZEN_SECONDS = 5.0


class Watchdog:
    """A server that is silent for `timeout` seconds is lost. Its threads need no event loop to be running."""

    def __init__(self, deployment: Deployment, timeout: float) -> None:
        self.loss: str | None = None
        self._processes, self._timeout = deployment.processes, timeout
        self._ended = threading.Event()
        self._waiting: set[asyncio.Future[None]] = set()
        for server in deployment.servers:
            threading.Thread(target=self._ping, args=(server.url,), name="sglang-ping", daemon=True).start()
        if self._processes:
            threading.Thread(target=self._poll_processes, name="sglang-watchdog", daemon=True).start()

    def check(self) -> None:
        self._check_processes()
        if self.loss:
            raise ServiceLostError(self.loss)

    async def guard(self, work: Awaitable[Result]) -> Result:
        """Await `work`, unless a server is lost first. If `work` finds one lost, all other calls fail too."""
        task, alarm = asyncio.ensure_future(work), asyncio.get_running_loop().create_future()
        self._waiting.add(alarm)
        try:
            if not self.loss:
                await asyncio.wait([task, alarm], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
        except ServiceLostError as error:
            self._check_processes()
            self.declare(str(error))
        finally:
            self._waiting.discard(alarm)
            task.cancel()
        raise ServiceLostError(self.loss or "")

    def declare(self, loss: str) -> None:
        if self.loss:
            return
        self.loss = loss
        self._ended.set()
        for alarm in list(self._waiting):
            with suppress(RuntimeError):  # Its loop has closed.
                alarm.get_loop().call_soon_threadsafe(alarm.cancel)

    def close(self) -> None:
        self.declare("The engine is closed.")

    def _check_processes(self) -> None:
        for process in self._processes:
            if fault := process.fault(_FROZEN_SECONDS):
                self.declare(fault)

    def _poll_processes(self) -> None:
        while not self._ended.wait(_PROCESS_SECONDS):
            self._check_processes()

    def _ping(self, url: str) -> None:
        failures = 0
        while not self._ended.wait(_PING_SECONDS):
            try:
                # This goes through the scheduler's loop but runs no model, so it is safe during a sleep.
                call_blocking(url, "/server_info", timeout=self._timeout / 2)
                failures = 0
            except RunError as error:
                failures += 1
                if failures == 2:
                    self.declare(str(error))
