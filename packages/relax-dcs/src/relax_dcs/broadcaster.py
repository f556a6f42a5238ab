"""The leader's broadcast thread, which sends the newest snapshot to every receiver that lacks it."""

import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from relax_dcs.attempt import Attempt, Outcome
from relax_dcs.channel import Channel
from relax_dcs.errors import DcsError, SyncError
from relax_dcs.membership import Membership
from relax_dcs.snapshot import Blocks, Snapshot

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS = 3


@dataclass(frozen=True)
class Report:
    """`bytes_sent` counts each completed broadcast once, not once per receiver. `full_bytes` is the version's size."""

    bytes_sent: int = 0
    full_bytes: int = 0
    seconds: float = 0.0


class Broadcaster:
    """Handles publishing, retries and late joiners alike: in each case a receiver lacks the newest snapshot."""

    def __init__(self, member: Membership, backend: str, device: torch.device, bucket_bytes: int, delta: bool) -> None:
        self._member = member
        self._backend, self._device = backend, device
        self._bucket_bytes, self._delta = bucket_bytes, delta
        self._channel: Channel | None = None
        self._channel_peers: list[str] = []
        # The rest is guarded by `member.changed`. Versions may repeat, so snapshots are compared by identity.
        self._newest: Snapshot | None = None
        self._base: Snapshot | None = None
        self._applied: dict[str, Snapshot] = {}
        self._attempts: Counter[str] = Counter()
        self._needs_full: set[str] = set()
        self._failures: dict[str, str] = {}
        self._publishing = self._busy = False
        self._started, self._bytes_sent = 0.0, 0
        self._thread = threading.Thread(target=self._run, name="dcs-broadcast", daemon=True)
        self._thread.start()

    def wait_for_receivers(self, count: int, timeout: float | None) -> None:
        def present() -> int:
            return sum(peer["role"] == "receiver" and not peer["lost"] for peer in self._member.peers.values())

        if not self._member.wait_until(lambda: present() >= count, timeout):
            raise DcsError(f"Only {present()} of {count} receivers joined within {timeout:g} s.")

    def start(self, version: int, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        changed = self._member.changed
        with changed:
            # Reuse the buffers of the snapshot before last, unless an unfinished publish may still be reading them.
            blocks = self._base.blocks if self._base and not self._publishing else Blocks()
            snapshot = Snapshot(version, self._bucket_bytes, blocks)
            self._base, self._newest = self._newest, snapshot
            self._publishing, self._started, self._bytes_sent = True, time.monotonic(), 0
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
                # This needs no time-out: each attempt has one, and the number of attempts is limited.
                member.changed.wait_for(lambda: not member.active or not (self._busy or self._stale_peers()))
            member.check()
            member.refresh()  # A receiver may have joined a moment ago.
            with member.changed:
                if member.id not in member.peers:
                    raise DcsError("A newer sender has taken this one's place in weight sync.")
                if self._stale_peers():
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
        return Report(self._bytes_sent, size, time.monotonic() - self._started)

    def close(self) -> None:
        self._member.close()
        self._thread.join(self._member.client.timeout)

    def _stale_peers(self) -> list[str]:
        receivers = [key for key, peer in self._member.peers.items() if peer["role"] == "receiver"]
        return [peer for peer in receivers if self._applied.get(peer) is not self._newest]

    def _has_work(self) -> bool:
        if self._newest is None or self._newest.abandoned or not self._stale_peers():
            return False
        # Only a first attempt over gloo may start while the snapshot is being packed: NCCL could deadlock with the
        # collectives that gather shards, and a slow gather must not use up the retries.
        return self._newest.complete or (self._backend == "gloo" and not self._attempts)

    def _run(self) -> None:
        member = self._member
        try:
            while True:
                with member.changed:
                    self._busy = False
                    member.changed.notify_all()
                    member.changed.wait_for(lambda: not member.active or self._has_work())
                    if not member.active or self._newest is None:
                        return
                    self._busy = True
                    snapshot, (peers, base) = self._newest, self._next_peers()
                    names = {peer: member.peers[peer]["name"] for peer in peers}
                    lost = {peer: Outcome("failed", reason) for peer in peers if (reason := member.lost_reason(peer))}
                for peer, outcome in (lost or self._broadcast(peers, snapshot, base)).items():
                    self._record(peer, names[peer], outcome, snapshot)
        except Exception as error:
            member.fail(error)
        finally:
            if self._channel:
                self._channel.close()

    def _next_peers(self) -> tuple[list[str], Snapshot | None]:
        """The next attempt's receivers, and the snapshot that their deltas are against, if any."""
        self._applied = {peer: snapshot for peer, snapshot in self._applied.items() if peer in self._member.peers}
        stale = self._stale_peers()
        have_base = [peer for peer in stale if self._applied.get(peer) is self._base and peer not in self._needs_full]
        if self._delta and self._base and have_base:
            return have_base, self._base
        together = [peer for peer in stale if self._attempts[peer] < _MAX_ATTEMPTS - 1]
        # A receiver's last attempt is made alone, so that it is never evicted for another's fault.
        return together or stale[:1], None

    def _broadcast(self, peers: list[str], snapshot: Snapshot, base: Snapshot | None) -> dict[str, Outcome]:
        # Outside a publish the trainer runs collectives, and two NCCL communicators at once can deadlock.
        backend = self._backend if self._publishing else "gloo"
        if self._channel is None or (self._channel_peers, self._channel.backend) != (peers, backend):
            self._close_channel()
            key = f"transfer/{secrets.token_hex(8)}"
            self._channel = Channel(self._member.client, key, 0, len(peers) + 1, backend, self._device)
            self._channel_peers = peers
        attempt = Attempt(self._member, self._channel, peers)
        outcomes = attempt.run(snapshot, base)
        if attempt.broken:
            self._close_channel()
        if snapshot is self._newest:
            self._bytes_sent += attempt.bytes_sent
        return outcomes

    def _close_channel(self) -> None:
        if self._channel:
            self._channel.close()
            self._member.client.call("clear", prefix=self._channel.key)
            self._channel = None

    def _record(self, peer: str, name: str, outcome: Outcome, snapshot: Snapshot) -> None:
        member = self._member
        with member.changed:
            if outcome.kind == "applied":
                self._applied[peer] = snapshot
                self._needs_full.discard(peer)
                self._failures.pop(name, None)  # A restarted receiver clears the failure of the one it replaced.
                return
            if peer not in member.peers:  # It closed, or a receiver of the same name replaced it.
                return
            if outcome.kind == "retry":
                self._needs_full.add(peer)
                self._attempts[peer] += 1
                if self._attempts[peer] < _MAX_ATTEMPTS:
                    logger.info("Sending weights to '%s' again: %s", name, outcome.cause)
                    return
            cause = outcome.cause if outcome.kind == "failed" else f"failed {_MAX_ATTEMPTS} transfers: {outcome.cause}"
            self._failures[name] = cause
        logger.warning("Evicting '%s' from weight sync: it %s", name, cause)
        member.client.call("evict", peer=member.id, target=peer, reason=f"it {cause}")
        member.refresh()
