"""Generation on SGLang's servers."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from relax_backends.config import EngineConfig
from relax_backends.engine.requests import finish_status, generation_of, new_job
from relax_backends.engine.scheduler import Job
from relax_backends.model.spec import ModelSpec
from relax_backends.probe import Probe
from relax_backends.sglang import deployment, messages
from relax_backends.sglang.api import RefusedError, server_name
from relax_backends.sglang.commands import Commands
from relax_backends.sglang.config import SglangConfig, media_refusal, require_supported
from relax_backends.sglang.media import media_fields, position_problem
from relax_backends.sglang.servers import Servers
from relax_backends.sglang.weight_update import Buckets, largest_bucket, parameter_shapes
from relax_core import Generation, InputError, NamedTensors, Request, RunError, ServiceLostError, Status, on_device

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# A server may be silent for minutes while it compiles kernels on first use.
_SILENCE_SECONDS = 300.0
_ABORT_RETRY_SECONDS = 0.2
_DRAIN_SECONDS = 1.0
_DETACH_SECONDS = 30.0


@dataclass(eq=False)
class _OpenRequest:
    job: Job
    aborted: asyncio.Event = field(default_factory=asyncio.Event)


class SglangEngine:
    """Implements `Engine`. Make one with `launch` or `attach`, which block.

    A response is generated in segments, each of which is one server call under one version of the weights. A sleep or
    an update aborts the running segments, and their requests resume afterwards from the tokens that they have.
    """

    def __init__(self, spec: ModelSpec, servers: Servers) -> None:
        self._spec, self._servers = spec, servers
        self._shapes = parameter_shapes(spec)
        self._version = 0
        self._open: dict[str, _OpenRequest] = {}
        self._segments: set[asyncio.Task[Any]] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._switching = asyncio.Lock()
        self._serving = asyncio.Event()
        self._pauses = 0
        """How many times all running segments have been aborted."""
        self._awake: bool | None = None if servers.paused else True
        """On shared GPUs, this is None until the first request, sleep or wake, so the trainer can start up first."""
        if self._awake:
            self._serving.set()
        self._partly_updated: set[str] = set()
        """The parameters that a failed update overwrote. Nothing is served until a complete update replaces them."""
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
        routed_experts: bool = False,
    ) -> Self:
        """Start the servers. With `sleeps` their GPUs are shared, and they hold memory only from a wake to a sleep.

        The first request wakes an engine that has not been told to sleep. `longest` is the longest sample of the run.
        With `routed_experts`, requests may ask for them.
        """
        config.check_listeners()
        require_supported(spec, config.rollout_num_gpus_per_engine)
        commands = Commands(
            spec=spec,
            config=config,
            engine=engine,
            sleeps=sleeps,
            threads=threads,
            longest=longest,
            routed_experts=routed_experts,
        )
        launched = deployment.launch(commands, start_timeout)
        servers = Servers(launched, _SILENCE_SECONDS)
        try:
            if sleeps:
                servers.start_asleep()
            return cls(spec, servers)
        except BaseException:
            servers.watchdog.close()
            launched.stop(keep_logs=True)
            raise

    @classmethod
    def attach(
        cls, spec: ModelSpec, url: str, *, timeout: float, routed_experts: bool = False, longest: int | None = None
    ) -> Self:
        """Use a running server, which counts as lost once it has been silent for `timeout` seconds."""
        attached = deployment.attach(spec, url, timeout=timeout, routed_experts=routed_experts, longest=longest)
        return cls(spec, Servers(attached, timeout))

    def check(self) -> None:
        """Raise ServiceLostError if a server is dead, frozen or out of reach."""
        if not self._closed:
            self._servers.watchdog.check()

    async def generate(self, request: Request) -> Generation:
        self._require_open()
        if request.id in self._open:
            raise InputError(f"Request {request.id} is already under way.")
        entry = self._open[request.id] = _OpenRequest(self._new_job(request))
        try:
            # Shielded, because a cancelled request must still be aborted on its server before any sleep or update.
            return generation_of(entry.job, await self._shielded(self._respond(entry)), self._spec)
        finally:
            if self._open.get(request.id) is entry:
                await self.abort(request.id)

    async def abort(self, request_id: str) -> None:
        if entry := self._open.pop(request_id, None):
            entry.aborted.set()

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
                await asyncio.wait(self._tasks, timeout=_DETACH_SECONDS if attached else _DRAIN_SECONDS)
            if attached:
                await asyncio.wait_for(self._servers.detach(), _DETACH_SECONDS)
        except (RunError, TimeoutError) as error:
            logger.warning("%s may need a restart: %r", server_name(self._servers.deployment.url), error)
        finally:
            await self._servers.close()

    def _require_open(self) -> None:
        if self._closed:
            raise RunError("The engine is closed.")

    def _new_job(self, request: Request) -> Job:
        if request.media and (refusal := media_refusal(self._spec)):
            raise InputError(f"Request {request.id}: {refusal}.")
        setting = "--kv-cache-gib, or SGLang's context length"
        job = new_job(request, self._spec, self._servers.deployment.capacity, cache_setting=setting)
        if request.media and (problem := position_problem(self._spec, job.max_length, request.media)):
            raise InputError(f"Request {request.id} {problem}.")
        return job

    async def _respond(self, entry: _OpenRequest) -> Status:
        job = entry.job
        try:
            while await self._await_serving(entry):
                version = self._version
                for token, log_prob in await self._generate_segment(entry):
                    job.tokens.append(token)
                    job.log_probs.append(log_prob)
                    job.versions.append(version)
                    if status := finish_status(job, self._spec):
                        return status
        except ServiceLostError:
            if not self._closed:
                raise
        return Status.ABORTED

    async def _await_serving(self, entry: _OpenRequest) -> bool:
        """Wait until the servers take requests, and tell whether this one is still wanted then."""
        if self._awake is None:
            self._awake = True
            self._spawn(self._switch())
        while not (self._serving.is_set() or entry.aborted.is_set()):
            await self._servers.watchdog.guard(_first_of(self._serving, entry.aborted))
        if self._mismatch and not entry.aborted.is_set():
            raise RunError(self._mismatch)
        return not entry.aborted.is_set()

    async def _generate_segment(self, entry: _OpenRequest) -> list[tuple[int, float]]:
        body, pauses = messages.continuation(entry.job, self._spec), self._pauses
        body |= media_fields(self._spec, entry.job.tokens, entry.job.request.media, self._servers.weights_id)
        extra_bytes = messages.routed_experts_bytes(entry.job, self._spec) + messages.sampling_mask_bytes(entry.job)
        self._segments.add(segment := self._spawn(self._servers.generate(body, extra_bytes)))
        segment.add_done_callback(self._segments.discard)
        aborted = asyncio.create_task(entry.aborted.wait())
        await asyncio.wait([segment, aborted], return_when=asyncio.FIRST_COMPLETED)
        aborted.cancel()
        await self._abort_segments({segment}, body["rid"])
        interrupted = entry.aborted.is_set() or self._pauses != pauses
        try:
            tokens = messages.sampled(segment.result())
        except RefusedError as error:
            if interrupted and error.status >= 500:
                return []  # Disaggregated servers report an abort during the KV transfer in this way.
            if error.status < 500:
                raise
            self._servers.watchdog.declare(str(error))  # The router reports a dead server in this way.
            raise ServiceLostError(str(error)) from error
        if not (tokens or interrupted):
            reason = segment.result()["meta_info"]["finish_reason"]
            raise RunError(f"SGLang gave request {entry.job.request.id} no tokens: {reason}")
        if tokens and entry.job.request.return_routed_experts:
            rows = len(entry.job.tokens) + len(tokens) - 1 - entry.job.routed_length
            if (experts := messages.routed_experts(segment.result(), rows, self._spec)) is None:
                return []  # Sample these tokens again, so that none is trained without its experts.
            entry.job.add_experts(experts)
        if entry.job.request.return_sampling_mask:
            entry.job.sampling_masks += messages.sampling_masks(segment.result(), [each for _, each in tokens])
        return tokens

    async def _abort_segments(self, segments: set[asyncio.Task[Any]], rid: str | None) -> None:
        # An abort can arrive before its request, and find nothing.
        while segments := {segment for segment in segments if not segment.done()}:
            await self._servers.abort(rid)
            await asyncio.wait(segments, timeout=_ABORT_RETRY_SECONDS)

    async def _update(self, version: int, tensors: NamedTensors) -> None:
        async with self._switching:
            await self._pause()
            await self._servers.set_released(self._servers.released - {deployment.WEIGHTS})
            await self._servers.begin_update(self._spec.device, largest_bucket(self._spec, self._shapes))
            buckets, sent = Buckets(tensors, self._spec, self._shapes, self._servers.allocate), set[str]()
            try:
                while bucket := await on_device(buckets.take):
                    sent |= buckets.names
                    await self._servers.send(bucket)
            except BaseException:
                self._partly_updated |= sent
                raise
            else:
                self._partly_updated -= sent
                self._version, self._probe, self._mismatch = version, buckets.probe, None
            finally:
                await self._servers.end_update()
                await self._reconcile()

    async def _switch(self) -> None:
        async with self._switching:
            if not self._closed:
                await self._reconcile()

    async def _reconcile(self) -> None:
        """Bring the servers to the state that was last asked for."""
        self.check()
        if not self._awake or self._partly_updated:
            await self._pause()
            await self._servers.set_released(self._servers.deployment.releasable)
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
        await self._abort_segments(self._segments, None)
        await self._servers.pause()

    def _spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        def forget(task: asyncio.Task[Result]) -> None:
            self._tasks.discard(task)
            with suppress(asyncio.CancelledError):
                task.exception()  # Mark it as retrieved, since its caller may have been cancelled.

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
