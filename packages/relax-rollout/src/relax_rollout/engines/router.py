"""Several served engines behind the `Engine` seam."""

import asyncio
import hashlib
import itertools
import logging
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from relax_core import Generation, InputError, NamedTensors, Request, RunError, ServiceLostError, Status, client
from relax_rollout.engines.dispatcher import Dispatcher, Ticket
from relax_rollout.engines.served import ServedEngine, no_tokens

logger = logging.getLogger(__name__)

_ABORT_AGAIN_SECONDS = 0.25


@dataclass(frozen=True)
class Membership:
    """The manager's list of all engines, so its newest message is enough. Any other was removed on purpose."""

    serial: int
    """Grows with each message, as they may arrive out of order."""
    serving: tuple[str, ...] = ()
    draining: tuple[str, ...] = ()
    """These finish the requests they have, and get no more."""
    lost: tuple[str, ...] = ()
    """These died or froze, perhaps of a request."""


@dataclass(eq=False)
class _Open:
    request: Request
    ticket: Ticket
    result: asyncio.Future[Generation]
    attempt: asyncio.Task[None] | None = None
    sent_as: str | None = None
    aborted: bool = False


@dataclass
class _Link:
    """One engine. `awake` is None while unknown: an earlier router may have left it asleep."""

    awake: bool | None = None
    draining: bool = False
    switching: asyncio.Lock = field(default_factory=asyncio.Lock)
    commands: set[asyncio.Task[None]] = field(default_factory=set)


class Router:
    """Implements `Engine`. `call(name, method, *args)` reaches the `ServedEngine` of that name.

    Requests with no session stay with the open requests of the same prompt. Each of several `routers` sends its
    requests to engines of its own, so that it knows their load.
    """

    def __init__(self, call: Callable[..., Awaitable[Any]], index: int = 0, routers: int = 1) -> None:
        self._call, self._index, self._routers = call, index, routers
        self._dispatcher = Dispatcher()
        self._serial = -1
        self._links: dict[str, _Link] = {}
        self._gone: set[str] = set()
        self._open: dict[Ticket, _Open] = {}
        self._by_id: dict[str, _Open] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        # An engine may still hold the same request from a cancelled attempt, or from a router that died.
        self._attempt_ids = map(f"{uuid.uuid4().hex[:8]}-{{}}".format, itertools.count())
        self._awake: bool | None = None
        self._closed = False

    async def route(self, membership: Membership) -> None:
        """Never waits for an engine."""
        if self._closed or membership.serial <= self._serial:
            return
        self._serial = membership.serial
        members = [name for name in (*membership.serving, *membership.draining) if name not in self._gone]
        for name in [name for name in self._links if name not in members]:
            self._drop(name, lost=name in membership.lost)
        for name in members:
            if name not in self._links:
                self._links[name] = _Link()
                self._command(name, self._switch).add_done_callback(_log_failure)
            self._links[name].draining = name in membership.draining
        self._dispatch()

    async def generate(self, request: Request) -> Generation:
        if self._closed:
            raise RunError("The engine is closed.")
        if request.id in self._by_id:
            raise InputError(f"Request {request.id} is already under way.")
        ticket = Ticket(_prompt_key(request), request.session, request.min_version)
        entry = _Open(request, ticket, asyncio.get_running_loop().create_future())
        self._open[ticket] = self._by_id[request.id] = entry
        self._dispatcher.add(ticket)
        self._dispatch()
        try:
            return await entry.result
        finally:
            if ticket in self._open:
                self._end(entry, no_tokens(Status.ABORTED))
                self._dispatch()

    async def abort(self, request_id: str) -> None:
        if entry := self._by_id.pop(request_id, None):
            entry.aborted = True
            if entry.sent_as is None or entry.ticket.engine is None:
                self._end(entry, no_tokens(Status.ABORTED))
                self._dispatch()
            else:
                self._command(entry.ticket.engine, self._abort, entry).add_done_callback(_log_failure)

    async def update_weights(self, version: int, tensors: NamedTensors) -> None:
        """Send the tensors to the present engines through `call`. Weight sync is faster, and serves later ones."""
        whole = list(tensors)

        async def update(name: str) -> None:
            await self._engine(name).update_weights(version, whole)

        await _all([self._command(name, update) for name in self._links])

    async def sleep(self) -> None:
        await self._switch_all(awake=False)

    async def wake(self) -> None:
        await self._switch_all(awake=True)

    async def close(self) -> None:
        """Drop the open requests, which end as aborted. The engines keep running."""
        self._closed = True
        for entry in list(self._open.values()):
            self._end(entry, no_tokens(Status.ABORTED))
        for name in list(self._links):
            self._drop(name, lost=False)
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _engine(self, name: str) -> ServedEngine:
        return client(ServedEngine, partial(self._call, name))

    def _dispatch(self) -> None:
        accepting = [name for name, link in self._links.items() if not link.draining]
        if shares := min(self._routers, len(accepting)):
            accepting = accepting[self._index % shares :: shares]
        self._dispatcher.accept_on([] if self._awake is False else accepting)
        while moved := self._dispatcher.plan():
            for entry in [self._open[ticket] for ticket in moved]:
                _cancel_attempt(entry)
                if entry.ticket.prompt in self._dispatcher.quarantined:
                    self._end(entry, no_tokens(Status.FAILED))
                elif entry.aborted:
                    self._end(entry, no_tokens(Status.ABORTED))
                elif entry.ticket.engine is not None:
                    entry.attempt = self._spawn(self._attempt(entry, entry.ticket.engine))

    async def _attempt(self, entry: _Open, name: str) -> None:
        outcome: Generation | Exception
        try:
            if entry.ticket.isolated:
                # An engine that was dead already, or dies while it waits for weights, is no evidence.
                await self._engine(name).wait_for(entry.request.min_version)
                if entry.attempt is not asyncio.current_task():
                    return
                entry.ticket.engine_was_alive = True
            entry.sent_as = f"{entry.request.id} (attempt {next(self._attempt_ids)})"
            outcome = await self._engine(name).generate(replace(entry.request, id=entry.sent_as))
        except Exception as error:
            outcome = error
        if entry.attempt is not asyncio.current_task():
            return  # It was cancelled, and the answer outran the cancellation.
        entry.attempt = None
        if isinstance(outcome, ServiceLostError):
            self._drop(name, lost=True)
        else:
            self._end(entry, outcome)
        self._dispatch()

    def _end(self, entry: _Open, outcome: Generation | Exception) -> None:
        _cancel_attempt(entry)
        del self._open[entry.ticket]
        if not entry.aborted:
            del self._by_id[entry.request.id]
        finished = isinstance(outcome, Generation) and outcome.status is not Status.ABORTED
        self._dispatcher.remove(entry.ticket, finished=finished)
        if entry.result.done():
            return
        if isinstance(outcome, Exception):
            entry.result.set_exception(outcome)
        else:
            entry.result.set_result(outcome)

    def _drop(self, name: str, *, lost: bool) -> None:
        if (link := self._links.pop(name, None)) is None:
            return
        self._gone.add(name)
        for command in link.commands - {asyncio.current_task()}:
            command.cancel()
        crashed = lost and not link.draining and link.awake is not False
        if culprit := self._dispatcher.drop(name, crashed=crashed):
            request = self._open[culprit].request
            logger.warning(
                "The prompt of request %s (%d tokens) crashed two engines, the second (%s) on its own. "
                "It is set aside, and its samples count as failed. See that engine's log for the cause.",
                request.id,
                len(request.tokens) - request.resumed,
                name,
            )

    async def _abort(self, name: str, entry: _Open) -> None:
        # Calls are not ordered, so an abort can arrive before its request and find nothing.
        while attempt := entry.attempt:
            await self._engine(name).abort(str(entry.sent_as))
            await asyncio.wait([attempt], timeout=_ABORT_AGAIN_SECONDS)

    async def _switch_all(self, *, awake: bool) -> None:
        self._awake = awake
        commands = [self._command(name, self._switch) for name in self._links]
        self._dispatch()
        await _all(commands)

    async def _switch(self, name: str) -> None:
        """Bring an engine to the state last asked for, one call at a time so that none overtakes another."""
        link = self._links[name]
        async with link.switching:
            while (wanted := self._awake) != link.awake:
                link.awake = None
                await (self._engine(name).wake() if wanted else self._engine(name).sleep())
                link.awake = wanted

    def _command(self, name: str, action: Callable[..., Awaitable[Any]], *args: Any) -> asyncio.Task[None]:
        """Run `action(name, *args)` until it ends or the engine is gone."""

        async def run() -> None:
            try:
                await action(name, *args)
            except ServiceLostError:
                self._drop(name, lost=True)
                self._dispatch()

        commands = self._links[name].commands
        commands.add(task := self._spawn(run()))
        task.add_done_callback(commands.discard)
        return task

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task


def _prompt_key(request: Request) -> bytes:
    """The same in every epoch, and however much of the response is resumed."""
    prompt = request.tokens[: len(request.tokens) - request.resumed]
    return hashlib.blake2b(repr(list(map(int, prompt))).encode(), digest_size=16).digest()


def _cancel_attempt(entry: _Open) -> None:
    if entry.attempt:
        entry.attempt.cancel()
    entry.attempt = entry.sent_as = None


async def _all(commands: Iterable[asyncio.Task[None]]) -> None:
    """A command that was cancelled with its engine is no error. Cancelling this leaves them running."""
    for outcome in await asyncio.shield(asyncio.gather(*commands, return_exceptions=True)):
        if isinstance(outcome, Exception):
            raise outcome


def _log_failure(command: asyncio.Task[None]) -> None:
    if not command.cancelled() and (error := command.exception()):
        logger.warning("An engine refused a command: %s", error)
