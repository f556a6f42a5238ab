"""Continuous batching in the caller's process."""

import asyncio
import itertools

import torch

from relax_backends.config import EngineConfig
from relax_backends.engine.plain_runner import PlainRunner, plain_scheduler
from relax_backends.engine.requests import finish_status, generation_of, new_job
from relax_backends.engine.scheduler import Batch, Job, Scheduler
from relax_backends.engine.tree_runner import TreeRunner
from relax_backends.hardware import release_memory
from relax_backends.memory import cache_tokens, cache_tokens_now
from relax_backends.model.policy import Policy
from relax_core import Generation, InputError, NamedTensors, Request, RunError, Status, on_device


class EmbeddedEngine:
    """Implements `Engine`. It may share its `Policy` with a trainer that runs only while it is idle."""

    def __init__(self, policy: Policy, config: EngineConfig) -> None:
        self._policy = policy
        self._spec = policy.spec
        self._config, self._capacity = config, cache_tokens(policy.spec, config)
        self._scheduler = (
            Scheduler(self._capacity, config.max_running_requests, config.max_prefill_tokens)
            if policy.is_fast
            else plain_scheduler(policy.spec, config, self._capacity)
        )
        # On the plain path each job has a cache of its own, so it gets its own root and shares no slots.
        self._roots = itertools.repeat(-1) if policy.is_fast else itertools.count(-1, -1)
        self._runner: TreeRunner | PlainRunner | None = None
        self._has_cache = False
        self._wants_experts = self._records_experts = False
        """Recording starts with the first request for them, and then covers all jobs, since they share the cache."""
        self._version = 0
        self._partly_updated: set[str] = set()
        """The parameters that a failed update overwrote. Nothing is served until a complete update replaces them."""
        self._open: dict[str, tuple[Job, asyncio.Future[Generation]]] = {}
        self._retired: list[Job] = []
        self._step_lock = asyncio.Lock()
        self._awake = True
        self._closed = False
        self._loop: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> Generation:
        if self._closed:
            raise RunError("The engine is closed.")
        if request.id in self._open:
            raise InputError(f"Request {request.id} is already under way.")
        job = new_job(request, self._spec, self._capacity, next(self._roots))
        result: asyncio.Future[Generation] = asyncio.get_running_loop().create_future()
        self._open[request.id] = job, result
        self._wants_experts |= request.return_routed_experts
        self._scheduler.add(job)
        self._keep_running()
        try:
            return await result
        finally:
            if self._is_open(job):
                await self.abort(request.id)

    async def abort(self, request_id: str) -> None:
        if request_id in self._open:
            self._finish(self._open[request_id][0], Status.ABORTED)

    async def update_weights(self, version: int, tensors: NamedTensors) -> None:
        """If the stream fails part-way, requests wait for the next one."""
        # Cancellation cannot stop the thread that copies, so tokens would be labelled with the old version.
        await asyncio.shield(self._update(version, tensors))

    async def sleep(self) -> None:
        self._awake = False
        async with self._step_lock:
            self._scheduler.preempt_all()
            self._has_cache = False
            await on_device(self._free)

    async def wake(self) -> None:
        self._awake = True
        self._keep_running()

    async def close(self) -> None:
        self._closed = True
        for request_id in list(self._open):
            await self.abort(request_id)
        await self.sleep()
        self._runner = None

    async def _update(self, version: int, tensors: NamedTensors) -> None:
        written: set[str] = set()

        def tracked() -> NamedTensors:
            for name, tensor in tensors:
                yield name, tensor
                written.add(name)

        async with self._step_lock:
            self._scheduler.preempt_all()
            try:
                await on_device(self._policy.load_weights, tracked())
            except BaseException:
                self._partly_updated |= written
                raise
            self._partly_updated -= written
            self._version = version
        if self._open:
            self._keep_running()

    def _keep_running(self) -> None:
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while True:
            async with self._step_lock:
                while self._retired:
                    self._scheduler.remove(self._retired.pop())
                if self._partly_updated or not (self._awake and self._scheduler.busy):
                    return
                try:
                    await self._step()
                except Exception as error:
                    for job, _ in list(self._open.values()):
                        if not (result := self._retire(job)).done():
                            result.set_exception(error)

    async def _step(self) -> None:
        while not self._has_cache or self._records_experts != self._wants_experts:
            self._scheduler.resize(await on_device(self._allocate))
            self._has_cache = True
        batch = self._scheduler.schedule()
        chosen, closed_meanwhile = await on_device(self._forward, batch), set(self._retired)
        for job, (token, log_prob) in zip(batch.jobs, chosen, strict=True):
            if job not in closed_meanwhile:
                job.tokens.append(token)
                job.log_probs.append(log_prob)
                job.versions.append(self._version)
                if status := finish_status(job, self._spec):
                    self._finish(job, status)

    def _allocate(self) -> int:
        """Allocate the cache, and return how many tokens it holds."""
        if self._records_experts != self._wants_experts:
            self._free()
            self._runner, self._records_experts, self._has_cache = None, True, False
        if self._runner is None:
            policy, longest = self._policy, min(self._spec.context_length, self._capacity)
            self._runner = (
                TreeRunner(policy, self._config, longest, records_experts=self._records_experts)
                if policy.is_fast
                else PlainRunner(policy, self._config)
            )
        self._runner.allocate(tokens := cache_tokens_now(self._spec, self._config))
        return tokens

    def _free(self) -> None:
        if self._runner:
            self._runner.free()
        release_memory(self._spec.device)

    @torch.inference_mode()
    def _forward(self, batch: Batch) -> list[tuple[int, float]]:
        assert self._runner is not None
        return self._runner.next_tokens(batch)

    def _is_open(self, job: Job) -> bool:
        return job.request.id in self._open and self._open[job.request.id][0] is job

    def _retire(self, job: Job) -> asyncio.Future[Generation]:
        # A forward pass may be reading the job's slots, so they are released before the next one.
        self._retired.append(job)
        return self._open.pop(job.request.id)[1]

    def _finish(self, job: Job, status: Status) -> None:
        if not (result := self._retire(job)).done():
            result.set_result(generation_of(job, status, self._spec))
