"""Roles as Ray Serve applications."""

import asyncio
import sys
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from relax_core.cluster import applications, directory, nodes, sweeper
from relax_core.cluster.directory import Address
from relax_core.cluster.outcome import Outcome, dumps
from relax_core.cluster.session import current_cluster, inherited_environment
from relax_core.cluster.stacks import Whereabouts, spied_stacks
from relax_core.cluster.tree import FAN_OUT, Call, branches, merged
from relax_core.errors import NoRoomError, RunError, ServiceLostError
from relax_core.seams.runtime import Placement
from relax_core.service import cancel_all

_CANCEL_SECONDS = 2
"""How long a cancelled call waits for the method to clean up."""
_CLOSE_SECONDS = 5
"""How long a role has for `close` before its process is killed."""
_ANSWER_SECONDS = 2
"""How long a process has to say where it is, before that is read from outside."""
_POLL_SECONDS = 0.1
_CHECK_SECONDS = 2
_PINNED_SECONDS = 30
"""How long a process waits for room on its own node. Those of a lost node may have taken it."""

_open_calls: Counter[tuple[str, str]] = Counter()
"""This process's calls that are under way, through any copy of a runtime, by role and method."""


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


class _NodeUnavailableError(Exception):
    pass


class RayRuntime:
    """Create it inside `ray_session`. A pickled copy reaches the same roles from any process of the cluster."""

    def __init__(self, *, start_timeout: float, heartbeat_timeout: float = 120) -> None:
        self.__setstate__((f"{current_cluster().name}-{uuid.uuid4().hex[:4]}", start_timeout, heartbeat_timeout))
        # Serve's controller takes seconds to start, so start it while the bus is starting.
        threading.Thread(target=_start_serve_early, daemon=True).start()

    def __getstate__(self) -> tuple[str, float, float]:
        return self._scope, self._start_timeout, self._heartbeat_timeout

    def __setstate__(self, state: tuple[str, float, float]) -> None:
        self._scope: str = state[0]
        self._start_timeout: float = state[1]
        self._heartbeat_timeout: float = state[2]
        self._starting: set[str] = set()
        self._frozen: set[Address] = set()
        self._links: dict[str, _Link] = {}
        self._lookups: dict[str, asyncio.Task[_Link]] = {}

    async def start(self, name: str, factory: Callable[[], object], placement: Placement) -> None:
        if name in self._starting:
            raise RuntimeError(f"{name} is already running")
        self._starting.add(name)
        try:
            if await asyncio.to_thread(directory.find, self._scope, name):
                raise RuntimeError(f"{name} is already running")
            try:
                await self._launch(name, dumps(factory), placement)
            except _NodeUnavailableError:
                if placement.borrowed_gpus:
                    message = f"The node whose GPUs {name} shared with the trainer has left the cluster"
                    raise ServiceLostError(message, (name,)) from None
                await self._launch(name, dumps(factory), replace(placement, node=None))
        finally:
            self._starting.remove(name)

    async def call(self, name: str, method: str, *args: Any) -> Any:
        return (await self.call_all([name], method, *args))[0]

    async def call_all(self, names: Sequence[str], method: str, *args: Any) -> list[Any]:
        call = Call(uuid.uuid4().hex, method, dumps(args))
        _open_calls[names[0], method] += 1
        try:
            outcomes = await self.relay(call, names)
        except BaseException:
            await self._cancel(call, names)
            raise
        finally:
            _open_calls[names[0], method] -= 1
        if outcomes[0].failed and len(names) > 1:
            await self._cancel(call, names)
        return [outcome.unwrap() for outcome in outcomes]

    async def call_each(self, names: Sequence[str], method: str) -> list[Any]:
        call = Call(uuid.uuid4().hex, method, dumps(()), ends_on_error=False)
        return [outcome.settled() for outcome in await self.relay(call, names)]

    async def relay(self, call: Call, names: Sequence[str]) -> list[Outcome]:
        if len(names) == 1:
            return await self._call_branch(call, names)
        return await merged(call, (self._call_branch(call, branch) for branch in branches(names)))

    async def stop(self, name: str) -> None:
        address = await asyncio.to_thread(directory.withdraw, self._scope, name)
        self._links.pop(name, None)
        if address is None:
            return
        try:
            if address not in self._frozen:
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

    async def whereabouts(self, names: Sequence[str]) -> dict[str, Whereabouts]:
        """Where each of these processes is. Those that are gone are left out."""
        found = await asyncio.gather(*map(self._whereabouts, names))
        return {name: each for name, each in zip(names, found, strict=True) if each}

    async def give_up(self, name: str) -> None:
        """It is frozen, so `stop` need not wait for its `close`."""
        with suppress(ServiceLostError):
            self._frozen.add((await self._link(name)).address)

    @staticmethod
    def open_calls() -> list[str]:
        return [f"{name} ({count} x {method})" for (name, method), count in sorted(_open_calls.items()) if count]

    async def _whereabouts(self, name: str) -> Whereabouts | None:
        with suppress(ServiceLostError):
            link = await self._link(name)
            with suppress(TimeoutError):
                own: Whereabouts = await asyncio.wait_for(_ask(name, link.actor, "whereabouts"), _ANSWER_SECONDS)
                return own
            stacks = await asyncio.to_thread(nodes.where_it_runs, link.address, spied_stacks)
            return Whereabouts(stacks or "Its node does not answer.", is_frozen=True)
        return None

    async def _call_branch(self, call: Call, names: Sequence[str]) -> list[Outcome]:
        try:
            actor = (await self._link(names[0])).actor
            outcomes: list[Outcome] = await _ask(names[0], actor, "call", call, names[1:])
        except ServiceLostError as error:
            return [Outcome.of_error(error)] * (1 if call.ends_on_error else len(names))
        return outcomes

    async def _cancel(self, call: Call, names: Sequence[str]) -> None:
        """Straight to each process, as a relay may be the one that is lost."""

        async def cancel(name: str) -> None:
            with suppress(ServiceLostError):
                await _ask(name, (await self._link(name)).actor, "cancel", call.id)

        # They go on if this is cancelled in turn.
        tasks = [asyncio.create_task(asyncio.wait_for(cancel(name), _CANCEL_SECONDS)) for name in names]
        await asyncio.shield(asyncio.gather(*tasks, return_exceptions=True))

    async def _launch(self, name: str, factory: bytes, placement: Placement) -> None:
        if placement.node and not await asyncio.to_thread(applications.is_alive, placement.node):
            raise _NodeUnavailableError
        # A new application each time, so that a restart need not wait for Serve to delete the last one.
        launch = _Launch(f"{self._scope}-{name}-{uuid.uuid4().hex[:4]}")
        deploying = asyncio.create_task(asyncio.to_thread(applications.deploy, launch.application, name, placement))
        try:
            async with asyncio.timeout(self._start_timeout) as deadline:
                await asyncio.shield(deploying)
                actor, launch.address = await self._await_replica(name, launch, placement)
                folders = [str(Path(entry).absolute()) for entry in sys.path]
                gpus = ",".join(placement.borrowed_gpus)
                await self._build(name, actor, factory, folders, str(Path.cwd()), gpus, inherited_environment())
            await asyncio.to_thread(directory.publish, self._scope, name, launch.address)
            self._links.pop(name, None)
        except BaseException as error:
            await asyncio.shield(self._abandon(name, launch, deploying))
            if isinstance(error, TimeoutError) and deadline.expired():
                raise self._too_slow(name, launch, placement) from None
            raise

    async def _await_replica(self, name: str, launch: _Launch, placement: Placement) -> tuple[Any, Address]:
        patience, silent, checked = applications.START_PATIENCE * self._heartbeat_timeout, 0, monotonic()
        unplaced = 0
        while silent < patience:
            launch.has_process, running = await asyncio.to_thread(applications.replica_state, launch.application, name)
            if running is not None:
                actor = await asyncio.to_thread(applications.find_actor, running)
                return actor, Address(launch.application, running, *await self._identify(name, actor))
            # The more processes start at once, the less often each asks.
            crowd = max(1, len(self._starting) // FAN_OUT)
            await asyncio.sleep(_POLL_SECONDS * crowd)
            if monotonic() - checked > _CHECK_SECONDS * crowd:
                # Ray may not have known yet that the node was lost, and would wait for it for ever.
                if placement.node and not await asyncio.to_thread(applications.is_alive, placement.node):
                    raise _NodeUnavailableError
                is_placed = await asyncio.to_thread(applications.is_placed, launch.application)
                silent, checked = silent + _CHECK_SECONDS * crowd if is_placed else 0, monotonic()
                unplaced += 0 if is_placed else _CHECK_SECONDS
                if placement.node and not placement.borrowed_gpus and unplaced >= _PINNED_SECONDS:
                    raise _NodeUnavailableError
        raise ServiceLostError(
            f"The process of {name} did not come up within {patience:g} s of its placement", (name,)
        )

    async def _identify(self, name: str, actor: Any) -> Any:
        try:
            return await asyncio.wait_for(_ask(name, actor, "identify"), self._heartbeat_timeout)
        except TimeoutError:
            cause = f"no heartbeat from {name} for {self._heartbeat_timeout:g} s as it started (--heartbeat-timeout)"
            raise ServiceLostError(cause, (name,)) from None

    async def _build(self, name: str, actor: Any, *args: Any) -> None:
        """Loading a model may take long, but the process answers meanwhile unless it is frozen."""
        building = asyncio.create_task(_ask(name, actor, "build", self, *args))
        try:
            while not (await asyncio.wait([building], timeout=self._heartbeat_timeout / 4))[0]:
                await self._identify(name, actor)
            building.result().unwrap()
        finally:
            await cancel_all([building])

    async def _abandon(self, name: str, launch: _Launch, deploying: asyncio.Task[None]) -> None:
        await asyncio.gather(deploying, return_exceptions=True)
        await asyncio.to_thread(_discard, launch.application, launch.address)
        await asyncio.to_thread(directory.withdraw, self._scope, name)

    def _too_slow(self, name: str, launch: _Launch, placement: Placement) -> RunError:
        kind = RunError
        if launch.address is not None:
            cause = "it was still building its role (loading a model, or waiting for its peers). Check its output"
        elif launch.has_process:
            cause = "its process was still starting. Check the load on its node"
        else:
            kind = NoRoomError
            wanted = ", ".join(f"{amount:g} {kind}" for kind, amount in applications.bundle(placement).items())
            cause = f"it was probably waiting for resources ({wanted}). See what is free with `ray status`"
        return kind(
            f"{name} did not start within {self._start_timeout:g} s: {cause}, or raise --service-start-timeout."
        )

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
    if address:
        # Ray would report a frozen process dead, and hand out its GPU, seconds before killing it.
        nodes.where_it_runs(address, sweeper.kill_if_here)
        if actor := applications.find_actor(address.actor):
            ray.kill(actor)
    applications.delete(application)
