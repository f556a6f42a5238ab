"""One attempt to bring a set of receivers to a snapshot."""

import secrets
import time
from typing import NamedTuple

from relax_dcs.channel import Channel
from relax_dcs.errors import TransferError
from relax_dcs.frames import send_snapshot
from relax_dcs.member import Member
from relax_dcs.snapshot import Snapshot

_ROLL_CALL_SECONDS = 10.0


class Outcome(NamedTuple):
    """`kind` is "applied", "retry" (the transfer broke, perhaps through another's fault) or "failed"."""

    kind: str
    cause: str = ""


class Round:
    """Every receiver answers once, even if the round is called off. Silence is what singles out a frozen one."""

    def __init__(self, member: Member, channel: Channel, peers: list[str]) -> None:
        self.bytes_sent = 0
        self.broken = False
        self._member = member
        self._channel = channel
        self._peers = peers
        self._key = secrets.token_hex(8)
        self._outcomes: dict[str, Outcome] = {}

    def run(self, snapshot: Snapshot, base: Snapshot | None) -> dict[str, Outcome]:
        member, channel = self._member, self._channel
        member.send(
            self._peers, kind="invite", round=self._key, group=channel.key, backend=channel.backend, peers=self._peers
        )
        timeout = patience = member.client.timeout
        began = time.monotonic()
        try:
            channel.connect(self._check)
            self.bytes_sent = send_snapshot(channel, snapshot, base, self._check)
        except RuntimeError:
            self._call_off()
            # Receivers still in the transfer answer at once, so a stall need not cost the time-out twice.
            patience = max(timeout - (time.monotonic() - began), min(timeout, _ROLL_CALL_SECONDS))
        deadline = time.monotonic() + patience
        while True:
            with member.changed:
                member.check()
                self._collect()
                if len(self._outcomes) == len(self._peers) or time.monotonic() > deadline:
                    break
                if self.broken or not self._troubled():
                    member.changed.wait(0.1)
                    continue
            # Gloo relays through receivers, so others may be waiting on the one that is gone.
            self._call_off()
        silent = Outcome("failed", f"did not answer within {timeout:g} s")
        outcomes = {peer: self._outcomes.get(peer, silent) for peer in self._peers}
        self.broken |= any(outcome.kind != "applied" for outcome in outcomes.values())
        return outcomes

    def _call_off(self) -> None:
        self.broken = True
        self._member.send(self._peers, kind="cancel", round=self._key)

    def _check(self) -> None:
        self._member.check()
        self._collect()
        if self._troubled():
            raise TransferError("a receiver dropped out")

    def _troubled(self) -> bool:
        return any(outcome.kind != "applied" for outcome in self._outcomes.values())

    def _collect(self) -> None:
        with self._member.changed:
            for message in self._member.mail:
                if message["round"] == self._key:
                    self._outcomes[message["from"]] = Outcome(message["kind"], message["cause"])
            self._member.mail.clear()
            for peer in self._peers:
                if absence := self._member.absence(peer):
                    self._outcomes.setdefault(peer, Outcome("failed", absence))
