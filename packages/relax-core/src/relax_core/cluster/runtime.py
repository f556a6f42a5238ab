"""Roles as Ray Serve applications."""

import asyncio
import sys
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from relax_core.cluster import applications, directory, sweeper
from relax_core.cluster.directory import Address
from relax_core.cluster.outcome import dumps
from relax_core.cluster.session import current_cluster, inherited_environment
from relax_core.errors import RunError, ServiceLostError
from relax_core.seams.runtime import Placement

_CANCEL_SECONDS = 2
"""How long a cancelled call waits for the method to clean up."""
_CLOSE_SECONDS = 5
"""How long a role has for `close` before its process is killed."""
_KILL_SECONDS = 15


@dataclass(frozen=True)
class _Link:
    address: Address
    actor: Any | None
    """None if the process is dead."""


@dataclass
class _Launch:
    """The progress of one role's start, for cleaning up and for explaining a time-out."""

    application: str
    has_process: bool = False
    address: Address | None = None


class RayRuntime:
    """Create it inside `ray_session`. A pickled copy reaches the same roles from any process of the cluster."""

    def __init__(self, *, start_timeout: float) -> None:
        self.__setstate__((f"{current_cluster().name}-{uuid.uuid4().hex[:4]}", start_timeout))
        # Serve's controller takes seconds to start, so start it while the bus is starting.
        threading.Thread(target=_start_serve_early, daemon=True).start()

    def __getstate__(self) -> tuple[str, float]:
        return self._scope, self._start_timeout

    def __setstate__(self, state: tuple[str, float]) -> None:
        self._scope: str = state[0]
        self._start_timeout: float = state[1]
        self._starting: set[str] = set()
        self._links: dict[str, _Link] = {}
        self._lookups: dict[str, asyncio.Task[_Link]] = {}

    async def start(self, name: str, factory: Callable[[], object], placement: Placement) -> None:
        if name in self._starting:
            raise RuntimeError(f"{name} is already running")
        self._starting.add(name)
        try:
            if await asyncio.to_thread(directory.find, self._scope, name):
                raise RuntimeError(f"{name} is already running")
            await self._launch(name, dumps(factory), placement)
        finally:
            self._starting.remove(name)

    async def call(self, name: str, method: str, *args: Any) -> Any:
        payload, call_id = dumps(args), uuid.uuid4().hex
        actor = (await self._link(name)).actor
        reply = asyncio.ensure_future(_ask(name, actor, "call", call_id, method, payload))
        try:
            return (await asyncio.shield(reply)).unwrap()
        except asyncio.CancelledError:
            if actor is not None and not reply.done():
                applications.send(actor, "cancel", call_id)
                await asyncio.wait([reply], timeout=_CANCEL_SECONDS)
            raise
        finally:
            if not reply.cancel() and not reply.cancelled():
                reply.exception()  # Retrieve it, or asyncio would log that it was never retrieved.

    async def stop(self, name: str) -> None:
        address = await asyncio.to_thread(directory.withdraw, self._scope, name)
        self._links.pop(name, None)
        if address is None:
            return
        try:
            actor = await asyncio.to_thread(applications.find_actor, address.actor)
            with suppress(ServiceLostError, TimeoutError):
                (await asyncio.wait_for(_ask(name, actor, "close"), _CLOSE_SECONDS)).unwrap()
        finally:
            await asyncio.shield(asyncio.to_thread(_discard, address.application, address))
            self._links.pop(name, None)

    async def pid(self, name: str) -> int:
        """The id of the role's process on its node, even if it is frozen or dead."""
        return (await self._link(name)).address.pid

    async def gpus(self, name: str) -> tuple[str, str]:
        """The role's node, and the ids of the GPUs that it holds there."""
        address = (await self._link(name)).address
        return address.node, address.gpus

    async def _launch(self, name: str, factory: bytes, placement: Placement) -> None:
        # A new application each time, so that a restart need not wait for Serve to delete the last one.
        launch = _Launch(f"{self._scope}-{name}-{uuid.uuid4().hex[:4]}")
        deploying = asyncio.create_task(asyncio.to_thread(applications.deploy, launch.application, name, placement))
        try:
            async with asyncio.timeout(self._start_timeout) as deadline:
                await asyncio.shield(deploying)
                actor, launch.address = await _await_replica(name, launch)
                folders = [str(Path(entry).absolute()) for entry in sys.path]
                gpus = ",".join(placement.borrowed_gpus)
                (
                    await _ask(name, actor, "build", factory, folders, str(Path.cwd()), gpus, inherited_environment())
                ).unwrap()
            await asyncio.to_thread(directory.publish, self._scope, name, launch.address)
            self._links.pop(name, None)
        except BaseException as error:
            await asyncio.shield(self._abandon(name, launch, deploying))
            if isinstance(error, TimeoutError) and deadline.expired():
                raise RunError(self._too_slow(name, launch, placement)) from None
            raise

    async def _abandon(self, name: str, launch: _Launch, deploying: asyncio.Task[None]) -> None:
        await asyncio.gather(deploying, return_exceptions=True)
        await asyncio.to_thread(_discard, launch.application, launch.address)
        await asyncio.to_thread(directory.withdraw, self._scope, name)

    def _too_slow(self, name: str, launch: _Launch, placement: Placement) -> str:
        if launch.address is not None:
            cause = "it was still building its role (loading a model, or waiting for its peers). Check its output"
        elif launch.has_process:
            cause = "its process was still starting. Check the load on its node"
        else:
            wanted = ", ".join(f"{amount:g} {kind}" for kind, amount in applications.bundle(placement).items())
            cause = f"it was probably waiting for resources ({wanted}). See what is free with `ray status`"
        return f"{name} did not start within {self._start_timeout:g} s: {cause}, or raise --service-start-timeout."

    async def _link(self, name: str) -> _Link:
        if link := self._links.get(name):
            return link
        if name not in self._lookups:  # Thousands of calls may be waiting for the same answer.
            self._lookups[name] = asyncio.create_task(asyncio.to_thread(self._look_up, name))
            self._lookups[name].add_done_callback(lambda _: self._lookups.pop(name))
        return await asyncio.shield(self._lookups[name])

    def _look_up(self, name: str) -> _Link:
        if (address := directory.find(self._scope, name)) is None:
            raise ServiceLostError(f"{name} is not running", (name,))
        link = _Link(address, applications.find_actor(address.actor))
        if link.actor is not None:
            # Kept only while the process lives: the name may then be started again through another copy.
            self._links[name] = link
            applications.send(link.actor, "wait_forever").future().add_done_callback(
                lambda _: self._links.pop(name, None)
            )
        return link


def _start_serve_early() -> None:
    with suppress(Exception):  # The first start tries again, and reports it.
        applications.start_serve()


async def _await_replica(name: str, launch: _Launch) -> tuple[Any, Address]:
    while True:
        launch.has_process, actor_name = await asyncio.to_thread(applications.replica_state, launch.application, name)
        if actor_name is not None:
            actor = await asyncio.to_thread(applications.find_actor, actor_name)
            return actor, Address(launch.application, actor_name, *await _ask(name, actor, "identify"))
        await asyncio.sleep(0.1)


async def _ask(name: str, actor: Any | None, method: str, *args: Any) -> Any:
    lost = ServiceLostError(f"The process of {name} has died or cannot be reached", (name,))
    if actor is None:
        raise lost
    try:
        return await applications.send(actor, method, *args)
    except RayTaskError:  # A fault of the replica itself. A role's exceptions come as outcomes.
        raise
    except RayError as error:
        raise lost from error


def _discard(application: str, address: Address | None) -> None:
    """End the application and its process, whatever state that is in."""
    actor = applications.find_actor(address.actor) if address else None
    applications.delete(application)
    if address is None or sweeper.kill_if_here(address.pid, address.born) or actor is None:
        return
    # Ray would report a frozen process dead, and hand out its GPU, seconds before killing it.
    there = NodeAffinitySchedulingStrategy(address.node, soft=False)
    task: Any = ray.remote(sweeper.kill_if_here)
    killing = task.options(num_cpus=0, max_retries=0, scheduling_strategy=there).remote(address.pid, address.born)
    with suppress(RayError):  # Its node may be gone or cut off.
        ray.get(killing, timeout=_KILL_SECONDS)
    ray.kill(actor)
