"""Which engine serves which request, and which prompt is to blame for a crash. No clock and no I/O.

Every prompt on an engine that crashes becomes a suspect. A suspect then runs only in isolation, with an engine
to itself. If that one crashes too the prompt is quarantined, and if its requests finish it is cleared.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

# A conversation has no request open between its turns, so the latest sessions are remembered.
_MAX_SESSIONS = 65536


@dataclass(eq=False)
class Ticket:
    """An open request."""

    prompt: Hashable
    session: str = ""
    min_version: int = 0
    engine: str | None = None
    isolated: bool = False
    engine_was_alive: bool = False
    """Set by the caller once the engine that isolates it is seen alive, with the weights to run it."""


# Ordered, so that decisions follow the order of arrival.
_Tickets = dict[Ticket, None]


class Dispatcher:
    """Report events to it, then act on `plan`."""

    def __init__(self) -> None:
        self.quarantined: set[Hashable] = set()
        self._suspects: set[Hashable] = set()
        self._accepting: list[str] = []
        self._waiting: _Tickets = {}
        self._on_engine: dict[str, _Tickets] = {}
        self._of_prompt: dict[Hashable, _Tickets] = {}
        self._session_engines: OrderedDict[str, str] = OrderedDict()
        self._moved: _Tickets = {}

    def accept_on(self, engines: Iterable[str]) -> None:
        """Only these get more requests. The others keep what they have."""
        self._accepting = list(engines)
        for engine in self._accepting:
            self._on_engine.setdefault(engine, {})

    def add(self, ticket: Ticket) -> None:
        self._of_prompt.setdefault(ticket.prompt, {})[ticket] = None
        self._move(ticket, None)

    def remove(self, ticket: Ticket, *, finished: bool = False) -> None:
        """`finished` says that it ran to its end, which an aborted request has not."""
        del self._place_of(ticket)[ticket], self._of_prompt[ticket.prompt][ticket]
        self._moved.pop(ticket, None)
        if not self._of_prompt[ticket.prompt]:
            del self._of_prompt[ticket.prompt]
            if finished and ticket.isolated:
                self._suspects.discard(ticket.prompt)

    def drop(self, engine: str, *, crashed: bool) -> Ticket | None:
        """Take back an engine's requests. Returns one whose prompt is quarantined by this, if any is."""
        tickets = list(self._on_engine.get(engine, ()))
        culprit = next((ticket for ticket in tickets if crashed and ticket.engine_was_alive), None)
        if crashed:
            prompts = dict.fromkeys(ticket.prompt for ticket in tickets)
            self._suspects.update(prompts)
            # Their copies on other engines are taken back too, before they crash those.
            tickets = [ticket for prompt in prompts for ticket in self._of_prompt[prompt]]
        if culprit:
            self._suspects.remove(culprit.prompt)
            self.quarantined.add(culprit.prompt)
        for ticket in tickets:
            self._move(ticket, None)
        self._on_engine.pop(engine, None)
        self._accepting = [other for other in self._accepting if other != engine]
        return culprit

    def plan(self) -> list[Ticket]:
        """The tickets that are new or have moved since the last plan. Any with no engine waits or is quarantined."""
        if self._accepting:
            reserved = self._isolate_suspects()
            if engines := [engine for engine in self._accepting if engine not in reserved]:
                for ticket in list(self._waiting):
                    if ticket.prompt not in self._suspects and ticket.prompt not in self.quarantined:
                        self._move(ticket, self._choose(ticket, engines))
        moved, self._moved = self._moved, {}
        return list(moved)

    def _isolate_suspects(self) -> set[str]:
        """Isolate the suspects that can run now. Returns the engines that hold one, or are being emptied for one."""
        if not self._suspects.intersection(self._of_prompt):
            return set()
        # A request for newer weights may be held until older requests are trained on. So only the oldest are
        # isolated or waited for, and the rest make way: anything else could deadlock.
        oldest = min(ticket.min_version for tickets in self._of_prompt.values() for ticket in tickets)
        isolated_on: dict[Hashable, str] = {}
        for engine, tickets in self._on_engine.items():
            for ticket in [ticket for ticket in tickets if ticket.isolated]:
                if ticket.min_version > oldest:
                    self._move(ticket, None)
                else:
                    isolated_on[ticket.prompt] = engine
        due: dict[Hashable, list[Ticket]] = {}
        for ticket in self._waiting:
            if ticket.prompt in self._suspects and ticket.min_version == oldest:
                due.setdefault(ticket.prompt, []).append(ticket)
        reserved = set(isolated_on.values())
        for prompt, suspected in due.items():
            spare = [engine for engine in self._accepting if engine not in reserved]
            if prompt not in isolated_on and spare:
                reserved.add(engine := min(spare, key=self._load))
                if all(ticket.min_version > oldest for ticket in self._on_engine[engine]):
                    for ticket in list(self._on_engine[engine]):
                        self._move(ticket, None)
                    isolated_on[prompt] = engine
            if isolated_on.get(prompt) in self._accepting:
                for ticket in suspected:
                    self._move(ticket, isolated_on[prompt], isolated=True)
        return reserved

    def _choose(self, ticket: Ticket, engines: list[str]) -> str:
        if ticket.session:
            home = self._session_engines.get(ticket.session)
        else:
            home = next((other.engine for other in self._of_prompt[ticket.prompt] if other.engine in engines), None)
        return home if home is not None and home in engines else min(engines, key=self._load)

    def _load(self, engine: str) -> int:
        return len(self._on_engine[engine])

    def _place_of(self, ticket: Ticket) -> _Tickets:
        return self._waiting if ticket.engine is None else self._on_engine[ticket.engine]

    def _move(self, ticket: Ticket, engine: str | None, *, isolated: bool = False) -> None:
        self._place_of(ticket).pop(ticket, None)
        ticket.engine, ticket.isolated, ticket.engine_was_alive = engine, isolated, False
        self._place_of(ticket)[ticket] = self._moved[ticket] = None
        if engine is not None and ticket.session:
            self._session_engines[ticket.session] = engine
            self._session_engines.move_to_end(ticket.session)
            if len(self._session_engines) > _MAX_SESSIONS:
                self._session_engines.popitem(last=False)
