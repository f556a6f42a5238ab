"""The leader's background thread, which brings every receiver to the newest snapshot."""

import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from relax_dcs.channel import Channel
from relax_dcs.errors import DcsError, SyncError
from relax_dcs.member import Member
from relax_dcs.round import Outcome, Round
from relax_dcs.snapshot import Blocks, Snapshot

logger = logging.getLogger(__name__)

_ATTEMPTS = 3


@dataclass(frozen=True)
class Report:
    """`bytes_sent` counts each finished broadcast once, however many heard it. `full_bytes` is the version's size."""

    bytes_sent: int = 0
    full_bytes: int = 0
    seconds: float = 0.0


class Courier:
    """Publishing, resending and serving a late joiner are all one case: a receiver lacks the newest snapshot."""

    def __init__(self, member: Member, backend: str, device: torch.device, bucket_bytes: int, delta: bool) -> None:
        self._member = member
        self._backend, self._device = backend, device
        self._bucket_bytes, self._delta = bucket_bytes, delta
        self._channel: Channel | None = None
        self._channel_peers: list[str] = []
        # The rest is guarded by `member.changed`. Snapshots are told apart by identity, as versions may repeat.
        self._newest: Snapshot | None = None
        self._base: Snapshot | None = None
        self._serving: dict[str, Snapshot] = {}
        self._attempts: Counter[str] = Counter()
        self._unstaged: set[str] = set()
        self._failures: dict[str, str] = {}
        self._publishing = self._busy = False
        self._began, self._bytes_sent = 0.0, 0
        self._thread = threading.Thread(target=self._run, name="dcs-courier", daemon=True)
        self._thread.start()

    def wait_for_receivers(self, count: int, timeout: float | None) -> None:
        def present() -> int:
            return sum(peer["role"] == "receiver" and not peer["lost"] for peer in self._member.peers.values())

        if not self._member.wait_until(lambda: present() >= count, timeout):
            raise DcsError(f"Only {present()} of {count} receivers joined within {timeout:g} s.")

    def start(self, version: int, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        changed = self._member.changed
        with changed:
            # The snapshot before last is free, unless a publish was left unfinished.
            blocks = self._base.blocks if self._base and not self._publishing else Blocks()
            snapshot = Snapshot(version, self._bucket_bytes, blocks)
            self._base, self._newest = self._newest, snapshot
            self._publishing, self._began, self._bytes_sent = True, time.monotonic(), 0
            self._attempts.clear()
            changed.notify_all()
        try:
            snapshot.pack(named_tensors)
        finally:
            with changed:
                if snapshot.complete:
                    self._member.version = version
                else:
                    self._newest, self._base, self._publishing = self._base, None, False
                changed.notify_all()

    def finish(self) -> Report:
        member, snapshot = self._member, self._newest
        if snapshot is None:
            raise DcsError("There is no version to finish. Call start first.")
        while True:
            with member.changed:
                # Needs no time-out of its own: rounds have one, and a receiver gets only so many rounds.
                member.changed.wait_for(lambda: not member.active or not (self._busy or self._behind()))
            member.check()
            member.refresh()  # Someone may have joined a moment ago.
            with member.changed:
                if member.id not in member.peers:
                    raise DcsError("A newer sender has taken this one's place in weight sync.")
                if self._behind():
                    continue
                failures = dict(sorted(self._failures.items()))
                self._failures.clear()
                self._publishing = False
                break
        if failures:
            causes = "; ".join(f"'{name}' {cause}" for name, cause in failures.items())
            raise SyncError(
                f"Weight version {snapshot.version} did not reach every receiver (time-out "
                f"{member.client.timeout:g} s): {causes}. Read that receiver's log and restart it, "
                "or raise the time-out if it is only slow.",
                tuple(failures),
            )
        size = sum(bucket.stop - bucket.start for bucket in snapshot.buckets)
        return Report(self._bytes_sent, size, time.monotonic() - self._began)

    def close(self) -> None:
        self._member.close()
        self._thread.join(self._member.client.timeout)

    def _behind(self) -> list[str]:
        receivers = [key for key, peer in self._member.peers.items() if peer["role"] == "receiver"]
        return [peer for peer in receivers if self._serving.get(peer) is not self._newest]

    def _due(self) -> bool:
        if self._newest is None or self._newest.abandoned or not self._behind():
            return False
        # NCCL must not run beside the collectives that gather shards, and a slow gather must not use up retries.
        return self._newest.complete or (self._backend == "gloo" and not self._attempts)

    def _run(self) -> None:
        member = self._member
        try:
            while True:
                with member.changed:
                    self._busy = False
                    member.changed.notify_all()
                    member.changed.wait_for(lambda: not member.active or self._due())
                    if not member.active or self._newest is None:
                        return
                    self._busy = True
                    snapshot, (peers, base) = self._newest, self._choose()
                    names = {peer: member.peers[peer]["name"] for peer in peers}
                    lost = {peer: Outcome("failed", why) for peer in peers if (why := member.absence(peer))}
                for peer, outcome in (lost or self._deliver(peers, snapshot, base)).items():
                    self._settle(peer, names[peer], outcome, snapshot)
        except Exception as error:
            member.fail(error if isinstance(error, DcsError) else DcsError(f"The weight sender broke: {error!r}"))
        finally:
            if self._channel:
                self._channel.close()

    def _choose(self) -> tuple[list[str], Snapshot | None]:
        """The next round's receivers, and the base of their deltas."""
        self._serving = {peer: held for peer, held in self._serving.items() if peer in self._member.peers}
        behind = self._behind()
        if self._delta and self._base:
            based = [peer for peer in behind if self._serving.get(peer) is self._base and peer not in self._unstaged]
            if based:
                return based, self._base
        together = [peer for peer in behind if self._attempts[peer] < _ATTEMPTS - 1]
        # A last attempt is made alone, so that nobody is evicted for another's fault.
        return together or behind[:1], None

    def _deliver(self, peers: list[str], snapshot: Snapshot, base: Snapshot | None) -> dict[str, Outcome]:
        # Outside a publish the trainer runs collectives, and two NCCL communicators at once can deadlock.
        backend = self._backend if self._publishing else "gloo"
        if self._channel is None or (self._channel_peers, self._channel.backend) != (peers, backend):
            self._drop_channel()
            key = f"transfer/{secrets.token_hex(8)}"
            self._channel = Channel(self._member.client, key, 0, len(peers) + 1, backend, self._device)
            self._channel_peers = peers
        attempt = Round(self._member, self._channel, peers)
        outcomes = attempt.run(snapshot, base)
        if attempt.broken:
            self._drop_channel()
        if snapshot is self._newest:
            self._bytes_sent += attempt.bytes_sent
        return outcomes

    def _drop_channel(self) -> None:
        if self._channel:
            self._channel.close()
            self._member.client.call("clear", prefix=self._channel.key)
            self._channel = None

    def _settle(self, peer: str, name: str, outcome: Outcome, snapshot: Snapshot) -> None:
        member = self._member
        with member.changed:
            if outcome.kind == "applied":
                self._serving[peer] = snapshot
                self._unstaged.discard(peer)
                self._failures.pop(name, None)  # A restarted receiver makes up for its namesake.
                return
            if peer not in member.peers:  # It closed, or a namesake took over.
                return
            if outcome.kind == "retry":
                self._unstaged.add(peer)
                self._attempts[peer] += 1
                if self._attempts[peer] < _ATTEMPTS:
                    logger.info("Sending weights to '%s' again: %s", name, outcome.cause)
                    return
            cause = outcome.cause if outcome.kind == "failed" else f"failed {_ATTEMPTS} transfers: {outcome.cause}"
            self._failures[name] = cause
        logger.warning("Evicting '%s' from weight sync: it %s", name, cause)
        member.client.call("evict", peer=member.id, target=peer, reason=f"it {cause}")
        member.refresh()
