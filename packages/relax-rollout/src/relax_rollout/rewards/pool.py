"""Run calls in worker processes, and replace a worker that hangs or dies."""

import asyncio
import io
import itertools
import marshal
import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Event
from types import CodeType
from typing import Any

import cloudpickle

from relax_rollout.rewards.outcome import Failure
from relax_rollout.rewards.process_group import describe_exit
from relax_rollout.rewards.worker import CALL, LOAD, WorkerProcess

_MAX_DEFAULT_WORKERS = 16
_LOAD_SECONDS = 300.0
_POLL_SECONDS = 0.05
# A cancelled call gets this long to finish before its worker is killed, since starting a new worker costs more.
_GRACE_SECONDS = 1.0
_CANCELLED = Failure("cancelled", "scoring was stopped")
_task_ids = itertools.count()


class WorkerTask:
    """A function for workers to call. Each worker runs `loader` once to get it, outside any call's timeout."""

    def __init__(self, name: str, loader: Callable[[], Callable[[Any], Any]]) -> None:
        _Pickler(buffer := io.BytesIO()).dump(loader)
        self.id, self.name, self.loader = next(_task_ids), name, buffer.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file names in code, which cloudpickle blanks and errors need. Workers run this same interpreter."""

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


class WorkerPool:
    """A thread waits on each busy worker, so timeouts hold even while the event loop is busy generating."""

    def __init__(self, size: int | None, timeout: float, environment: Mapping[str, str] | None = None) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._size = size or min(cores, _MAX_DEFAULT_WORKERS)
        self._timeout, self._environment = timeout, environment or {}
        self._threads: ThreadPoolExecutor | None = None
        self._idle: list[WorkerProcess] = []
        self._closing = Event()

    async def run(self, task: WorkerTask, argument: object) -> Any:
        """The task's result for `argument`, or a Failure."""
        if self._threads is None:
            self._threads = ThreadPoolExecutor(self._size, thread_name_prefix="reward")
        abandoned = Event()
        try:
            return await asyncio.wrap_future(self._threads.submit(self._run_in_worker, task, argument, abandoned))
        finally:
            abandoned.set()

    def run_blocking(self, task: WorkerTask, argument: object) -> Any:
        """As `run`, on the caller's thread."""
        return self._run_in_worker(task, argument, Event())

    def kill_idle(self) -> None:
        while self._idle:
            self._idle.pop().kill()

    async def close(self) -> None:
        """Kill every worker. A later call starts new ones."""
        if self._threads is not None:
            self._closing.set()
            await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, self._shut_down, self._threads))

    def _shut_down(self, threads: ThreadPoolExecutor) -> None:
        threads.shutdown()
        self.kill_idle()
        self._threads = None
        self._closing.clear()

    def _run_in_worker(self, task: WorkerTask, argument: object, abandoned: Event) -> Any:
        if self._closing.is_set():
            return _CANCELLED
        data = cloudpickle.dumps(argument)
        worker = self._take_worker()
        try:
            if task.id not in worker.loaded_tasks:
                worker.requests.send((LOAD, task.id, task.loader))
                # The next call needs this worker loaded too, so loading is never abandoned.
                if failure := self._receive(worker, f"loading {task.name}", _LOAD_SECONDS, Event()):
                    return replace(failure, ran_too_long=False, score=None)  # It has not seen the sample yet.
                worker.loaded_tasks.add(task.id)
            if abandoned.is_set():
                return _CANCELLED
            worker.requests.send((CALL, task.id, data))
            return self._receive(worker, task.name, self._timeout, abandoned)
        except (EOFError, OSError):
            return Failure("crash", f"the worker running {task.name} ended with {describe_exit(worker.kill())}")
        except BaseException:  # After Ctrl-C in a blocking call, the next call would read this one's reply.
            worker.kill()
            raise
        finally:
            self._idle.append(worker)

    def _take_worker(self) -> WorkerProcess:
        while True:
            try:
                worker = self._idle.pop()
            except IndexError:
                return WorkerProcess(self._environment)
            if worker.alive:
                return worker
            worker.kill()

    def _receive(self, worker: WorkerProcess, name: str, seconds: float, abandoned: Event) -> Any:
        started = time.monotonic()
        while not worker.replies.poll(min(_POLL_SECONDS, seconds)):
            elapsed = time.monotonic() - started
            if not worker.alive:  # A process that it forked may be holding the pipe open.
                raise EOFError
            if self._closing.is_set() or (abandoned.is_set() and elapsed > _GRACE_SECONDS):
                worker.kill()
                return _CANCELLED
            if elapsed > seconds:
                worker.kill()
                return Failure.timeout(name, seconds)
        return worker.replies.recv()
