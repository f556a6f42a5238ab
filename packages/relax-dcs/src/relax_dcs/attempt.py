"""One attempt to send a version to a set of receivers."""

import logging
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from relax_dcs.errors import RankError, TransferError
from relax_dcs.membership import Membership
from relax_dcs.route import Seat

logger = logging.getLogger(__name__)

_CANCEL_ACK_SECONDS = 30.0


class Outcome(NamedTuple):
    """`kind` is "applied", "retry" (the transfer failed, perhaps because of another receiver) or "failed"."""

    kind: str
    cause: str = ""


class Attempt:
    """Every receiver replies once, even if the attempt is cancelled, so one that does not reply must be frozen."""

    def __init__(self, member: Membership, seats: Mapping[str, Seat]) -> None:
        self.bytes_sent = 0
        self.broken = False
        self._member = member
        self._seats, self._peers = seats, list(seats)
        self._key = secrets.token_hex(8)
        self._outcomes: dict[str, Outcome] = {}

    def run(self, invite: Mapping[str, Any], send: Callable[[Callable[[], None]], int]) -> dict[str, Outcome]:
        """`send` is given a check to call while it waits, and returns the bytes that it sent."""
        member = self._member
        member.send({peer: {"seat": seat} for peer, seat in self._seats.items()}, attempt=self._key, **invite)
        timeout = reply_timeout = member.client.timeout
        started = time.monotonic()
        try:
            self.bytes_sent = send(self._check)
        except RankError:
            self._cancel()
            raise
        except (RuntimeError, OSError) as error:
            logger.info("A transfer of weights was cancelled: %s", error)
            self._cancel()
            # Healthy receivers acknowledge a cancellation at once, so a stall need not cost the time-out twice.
            reply_timeout = max(timeout - (time.monotonic() - started), min(timeout, _CANCEL_ACK_SECONDS))
        deadline = time.monotonic() + reply_timeout
        while True:
            with member.changed:
                member.check()
                self._collect_replies()
                if len(self._outcomes) == len(self._peers) or time.monotonic() > deadline:
                    break
                if self.broken or not self._any_failed():
                    member.changed.wait(0.1)
                    continue
            # Buckets are relayed through receivers, so cancel: the others may be waiting on the one that failed.
            self._cancel()
        timed_out = Outcome("failed", f"did not answer within {timeout:g} s")
        outcomes = {peer: self._outcomes.get(peer, timed_out) for peer in self._peers}
        self.broken |= any(outcome.kind != "applied" for outcome in outcomes.values())
        return outcomes

    def _cancel(self) -> None:
        self.broken = True
        self._member.send({peer: {} for peer in self._peers}, kind="cancel", attempt=self._key)

    def _check(self) -> None:
        self._member.check()
        self._collect_replies()
        if self._any_failed():
            raise TransferError("a receiver dropped out")

    def _any_failed(self) -> bool:
        return any(outcome.kind != "applied" for outcome in self._outcomes.values())

    def _collect_replies(self) -> None:
        with self._member.changed:
            for message in self._member.inbox:
                if message["attempt"] == self._key:
                    self._outcomes[message["from"]] = Outcome(message["kind"], message["cause"])
            self._member.inbox.clear()
            for peer in self._peers:
                if reason := self._member.lost_reason(peer):
                    self._outcomes.setdefault(peer, Outcome("failed", reason))
