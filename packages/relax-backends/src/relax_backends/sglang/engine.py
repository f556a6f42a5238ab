"""Generation on SGLang's servers."""

import asyncio
import logging
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from relax_backends.config import EngineConfig
from relax_backends.engine.requests import ending, generation_of, new_job
from relax_backends.engine.scheduler import Job
from relax_backends.model.spec import ModelSpec
from relax_backends.probe import Probe
from relax_backends.sglang import deployment, messages
from relax_backends.sglang.api import RefusedError
from relax_backends.sglang.buckets import Buckets, parameter_shapes
from relax_backends.sglang.config import SglangConfig
from relax_backends.sglang.media import media_fields, position_problem
from relax_backends.sglang.servers import Servers
from relax_core import (
    Generation,
    InputError,
    NamedTensors,
    Request,
    RunError,
    SamplingParams,
    ServiceLostError,
    Status,
    on_device,
    shown_url,
)

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# A first use may compile kernels for minutes, with the scheduler's loop held up.
_PATIENCE_SECONDS = 300.0
_ABORT_AGAIN_SECONDS = 0.2
_LAST_WORDS_SECONDS = 1.0
_LEAVE_SECONDS = 30.0


@dataclass(eq=False)
class _Open:
    job: Job
    aborted: asyncio.Event = field(default_factory=asyncio.Event)


class SglangEngine:
    """Implements `Engine`. Make one with `launch` or `attach`, which block.

    A response is made of legs, each one call to a server under one version of the weights. A sleep or an update
    aborts the legs under way, and their requests go on afterwards from the tokens that they have.
    """

    def __init__(self, spec: ModelSpec, servers: Servers) -> None:
        self._spec, self._servers = spec, servers
        self._shapes = parameter_shapes(spec)
        self._version = 0
        self._open: dict[str, _Open] = {}
        self._legs: set[asyncio.Task[Any]] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._switching = asyncio.Lock()
        self._serving = asyncio.Event()
        self._pauses = 0
        """How often all legs have been called off."""
        self._awake: bool | None = None if servers.paused else True
        """On shared GPUs, None until it is first used or told, so that the trainer has the memory to start with."""
        if self._awake:
            self._serving.set()
        self._torn: set[str] = set()
        """The parameters that a failed stream overwrote. Nothing is served until a whole stream replaces them."""
        self._probe: Probe | None = None
        self._mismatch: str | None = None
        self._closed = False

    @classmethod
    def launch(
        cls,
        spec: ModelSpec,
        config: SglangConfig,
        engine: EngineConfig,
        *,
        start_timeout: float,
        sleeps: bool = False,
        threads: int = 1,
        longest: int | None = None,
    ) -> Self:
        """Start the servers. With `sleeps` their GPUs are shared, and they hold memory only from a wake to a sleep.

        The first request wakes an engine that has not been told to sleep. `longest` is the longest sample of the run.
        """
        launched = deployment.launch(
            spec, config, engine, timeout=start_timeout, sleeps=sleeps, threads=threads, longest=longest
        )
        servers = Servers(launched, _PATIENCE_SECONDS)
        try:
            if sleeps:
                servers.start_asleep()
            return cls(spec, servers)
        except BaseException:
            servers.watch.close()
            launched.stop(keep_logs=True)
            raise

    @classmethod
    def attach(cls, spec: ModelSpec, url: str, *, timeout: float) -> Self:
        """Use a running server, which counts as lost once it has been silent for `timeout` seconds."""
        return cls(spec, Servers(deployment.attach(spec, url, timeout=timeout), timeout))

    @property
    def pids(self) -> list[int]:
        """Of the launched servers, and then of their router if they have one."""
        return [process.pid for process in self._servers.deployment.processes]

    @property
    def urls(self) -> list[str]:
        return [server.url for server in self._servers.deployment.servers]

    def check(self) -> None:
        """Raise ServiceLostError if a server is dead, frozen or out of reach."""
        if not self._closed:
            self._servers.watch.check()

    async def generate(self, request: Request) -> Generation:
        self._require_open()
        if request.id in self._open:
            raise InputError(f"Request {request.id} is already under way.")
        entry = self._open[request.id] = _Open(self._new_job(request))
        try:
            # A cancelled request is still seen out of its server, before which no sleep or update may begin.
            return generation_of(entry.job, await self._shielded(self._respond(entry)), self._spec)
        finally:
            if self._open.get(request.id) is entry:
                await self.abort(request.id)

    async def abort(self, request_id: str) -> None:
        if entry := self._open.pop(request_id, None):
            entry.aborted.set()

    async def prompt_log_probs(self, tokens: Sequence[int]) -> list[float]:
        """The unscaled log-prob of each token after the first. Like a request, it waits through a sleep."""
        self._require_open()
        entry = _Open(self._new_job(Request(id="to score", tokens=tokens, sampling=SamplingParams(max_new_tokens=1))))
        while await self._turn(entry):
            async with self._switching:
                self._require_open()
                if self._serving.is_set():
                    return await self._servers.score(entry.job.tokens)
        raise RunError("The engine is closed.")

    async def update_weights(self, version: int, tensors: NamedTensors) -> None:
        """If the stream fails part-way, requests wait for the next one. If its probe fails, they fail until then."""
        self._require_open()
        await self._shielded(self._update(version, tensors))

    async def sleep(self) -> None:
        self._awake = False
        await self._shielded(self._switch())

    async def wake(self) -> None:
        self._awake = True
        await self._shielded(self._switch())

    async def close(self) -> None:
        """Stop launched servers. Attached ones are left awake."""
        if self._closed:
            return
        self._closed = True
        for request_id in list(self._open):
            await self.abort(request_id)
        try:
            attached = not self._servers.deployment.processes
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=_LEAVE_SECONDS if attached else _LAST_WORDS_SECONDS)
            if attached:
                await asyncio.wait_for(self._servers.leave(), _LEAVE_SECONDS)
        except (RunError, TimeoutError) as error:
            logger.warning("SGLang at %s may need a restart: %r", shown_url(self.urls[0]), error)
        finally:
            await self._servers.close()

    def _require_open(self) -> None:
        if self._closed:
            raise RunError("The engine is closed.")

    def _new_job(self, request: Request) -> Job:
        setting = "--kv-cache-gib, or SGLang's context length"
        job = new_job(request, self._spec, self._servers.deployment.capacity, cache_setting=setting)
        if request.media and (problem := position_problem(self._spec, job.max_length, request.media)):
            raise InputError(f"Request {request.id} {problem}.")
        return job

    async def _respond(self, entry: _Open) -> Status:
        job = entry.job
        try:
            while await self._turn(entry):
                version = self._version
                for token, log_prob in await self._leg(entry):
                    job.tokens.append(token)
                    job.log_probs.append(log_prob)
                    job.versions.append(version)
                    if status := ending(job, self._spec):
                        return status
        except ServiceLostError:
            if not self._closed:
                raise
        return Status.ABORTED

    async def _turn(self, entry: _Open) -> bool:
        """Wait until the servers take requests, and tell whether this one is still wanted then."""
        if self._awake is None:
            self._awake = True
            self._spawn(self._switch())
        while not (self._serving.is_set() or entry.aborted.is_set()):
            await self._servers.watch.guard(_first_of(self._serving, entry.aborted))
        if self._mismatch and not entry.aborted.is_set():
            raise RunError(self._mismatch)
        return not entry.aborted.is_set()

    async def _leg(self, entry: _Open) -> list[tuple[int, float]]:
        body, pauses = messages.continuation(entry.job, self._spec), self._pauses
        body |= media_fields(self._spec, entry.job.tokens, entry.job.request.media, self._servers.weights_id)
        self._legs.add(leg := self._spawn(self._servers.generate(body)))
        leg.add_done_callback(self._legs.discard)
        aborted = asyncio.create_task(entry.aborted.wait())
        await asyncio.wait([leg, aborted], return_when=asyncio.FIRST_COMPLETED)
        aborted.cancel()
        await self._abort_legs({leg}, body["rid"])
        called_off = entry.aborted.is_set() or self._pauses != pauses
        try:
            tokens = messages.sampled(leg.result())
        except RefusedError as error:
            if called_off and error.status >= 500:
                return []  # How the prefill/decode split reports an abort during its transfer.
            if error.status < 500:
                raise
            self._servers.watch.declare(str(error))  # How the router reports a server that is gone.
            raise ServiceLostError(str(error)) from error
        if not (tokens or called_off):
            reason = leg.result()["meta_info"]["finish_reason"]
            raise RunError(f"SGLang gave request {entry.job.request.id} no tokens: {reason}")
        return tokens

    async def _abort_legs(self, legs: set[asyncio.Task[Any]], rid: str | None) -> None:
        # An abort can arrive before its request, and find nothing.
        while legs := {leg for leg in legs if not leg.done()}:
            await self._servers.abort(rid)
            await asyncio.wait(legs, timeout=_ABORT_AGAIN_SECONDS)

    async def _update(self, version: int, tensors: NamedTensors) -> None:
        async with self._switching:
            await self._pause()
            await self._servers.keep(deployment.WEIGHTS)
            await self._servers.begin_update()
            buckets, sent = Buckets(tensors, self._spec, self._shapes), set[str]()
            try:
                while bucket := await on_device(buckets.take):
                    sent |= buckets.names
                    await self._servers.send(bucket)
            except BaseException:
                self._torn |= sent
                raise
            else:
                self._torn -= sent
                self._version, self._probe, self._mismatch = version, buckets.probe, None
            finally:
                await self._servers.end_update()
                await self._settle()

    async def _switch(self) -> None:
        async with self._switching:
            if not self._closed:
                await self._settle()

    async def _settle(self) -> None:
        """Bring the servers to the state that was last asked for."""
        self.check()
        if not self._awake or self._torn:
            await self._pause()
            await self._servers.hold_released(self._servers.deployment.releasable)
            return
        await self._servers.resume()
        probe, self._probe = self._probe, None
        try:
            if probe:
                await self._servers.confirm(probe, self._spec)
        except ServiceLostError:
            raise
        except RunError as error:
            self._mismatch = f"Weight version {self._version}: {error}"
        self._serving.set()
        if self._mismatch:
            raise RunError(self._mismatch)

    async def _pause(self) -> None:
        self._serving.clear()
        self._pauses += 1
        await self._abort_legs(self._legs, None)
        await self._servers.pause()

    def _spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        def forget(task: asyncio.Task[Result]) -> None:
            self._tasks.discard(task)
            with suppress(asyncio.CancelledError):
                task.exception()  # Whoever waits for it is told. That may be nobody by now.

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(forget)
        return task

    async def _shielded(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Cancelling a caller must not leave the servers half-way through anything."""
        return await asyncio.shield(self._spawn(work))


async def _first_of(*events: asyncio.Event) -> None:
    waits = [asyncio.create_task(event.wait()) for event in events]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
