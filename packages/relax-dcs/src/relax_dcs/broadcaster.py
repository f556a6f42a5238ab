"""The leader's broadcast thread, which sends the newest version to every receiver that lacks it."""

import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from relax_dcs.attempt import Attempt, Outcome
from relax_dcs.buffers import HOST, allocate
from relax_dcs.errors import ChangedError, DcsError, SyncError, TransferError
from relax_dcs.frames import read_bucket, send_version, slot_bytes
from relax_dcs.membership import Membership
from relax_dcs.ranks import Leader, Source
from relax_dcs.route import Route, Seat, plan_seats
from relax_dcs.share import Shards

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS = 3


@dataclass(frozen=True)
class Report:
    """`bytes_sent` counts each completed broadcast once, not once per receiver. `full_bytes` is the version's size."""

    bytes_sent: int = 0
    full_bytes: int = 0
    seconds: float = 0.0


class Broadcaster:
    """Handles publishing, retries and late joiners alike: in each case a receiver lacks the newest version."""

    def __init__(self, member: Membership, ranks: Leader, gpu: torch.device | None, delta: bool) -> None:
        self._member, self._ranks, self._gpu, self._delta = member, ranks, gpu, delta
        self._route: Route | None = None
        self._places: dict[str, str | None] = {}
        self._seats: dict[str, Seat] = {}
        # The rest is guarded by `member.changed`.
        self._published: Source | None = None
        self._newest: Source | None = None
        """The published version, for as long as the ranks can still supply it."""
        self._base: Source | None = None
        self._applied: dict[str, Source] = {}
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

    def start(self, version: int, shards: Iterable[tuple[str, Shards]], *, copy: bool) -> None:
        changed, started = self._member.changed, time.monotonic()
        with changed:
            # This ends any transfer to a late joiner, which will get the new version instead.
            last, self._newest, self._base = self._newest, None, None
        source, same_layout = self._ranks.read(version, shards, copy=copy, delta=self._delta)
        with changed:
            self._newest, self._base = source, last if self._delta and same_layout else None
            self._published, self._publishing, self._started, self._bytes_sent = source, True, started, 0
            self._attempts.clear()
            self._member.version = version
            changed.notify_all()

    def finish(self) -> Report:
        if (source := self._published) is None:
            raise DcsError("There is no version to finish. Call start first.")
        try:
            report = self._await_receivers(source)
        except SyncError:
            self._ranks.end()
            raise
        except BaseException:
            self._ranks.stop_followers()
            raise
        self._ranks.end()
        return report

    def close(self) -> None:
        self._member.close()
        self._thread.join(self._member.client.timeout)
        self._ranks.close()

    def _await_receivers(self, source: Source) -> Report:
        member = self._member
        while True:
            with member.changed:
                # This needs no time-out: each attempt has one, and the number of attempts is limited.
                member.changed.wait_for(lambda: not member.active or not (self._busy or self._has_work()))
            member.check()
            member.refresh()  # A receiver may have joined a moment ago.
            with member.changed:
                if member.id not in member.peers:
                    raise DcsError("A newer sender has taken this one's place in weight sync.")
                if self._has_work():
                    continue
                failures = dict(sorted(self._failures.items()))
                self._failures.clear()
                self._publishing = False
                break
        if self._newest is not source:
            raise DcsError(f"The tensors of weight version {source.version} changed while they were being sent.")
        if failures:
            causes = "; ".join(f"'{name}' {cause}" for name, cause in failures.items())
            raise SyncError(
                f"Weight version {source.version} did not reach every receiver (time-out "
                f"{member.client.timeout:g} s): {causes}. Read that receiver's log and restart it, "
                "or raise the time-out if it is only slow.",
                tuple(failures),
            )
        return Report(self._bytes_sent, source.layout.size, time.monotonic() - self._started)

    def _stale_peers(self) -> list[str]:
        receivers = [key for key, peer in self._member.peers.items() if peer["role"] == "receiver"]
        return [peer for peer in receivers if self._applied.get(peer) is not self._newest]

    def _has_work(self) -> bool:
        if (source := self._newest) is None:
            return False
        # Tensors that stay in place are read even for no receiver, so that a later change to them will be noticed.
        return bool(self._stale_peers()) or (source.in_place and len(source.checksums) < len(source.layout.buckets))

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
                    source, (peers, delta) = self._newest, self._next_peers()
                    device, places = self._placed(peers)
                    names = {peer: member.peers[peer]["name"] for peer in peers}
                    lost = {peer: Outcome("failed", reason) for peer in peers if (reason := member.lost_reason(peer))}
                if not peers:
                    self._take_checksums(source)
                    continue
                outcomes = lost or self._broadcast(source, device, places, delta=delta)
                # An attempt that one receiver is known to have spoilt does not count against the others.
                counts = all(outcome.kind != "failed" for outcome in outcomes.values())
                for peer, outcome in outcomes.items():
                    self._record(peer, names[peer], outcome, source, counts=counts)
        except Exception as error:
            member.fail(error)
        finally:
            if self._route:
                self._route.close()

    def _next_peers(self) -> tuple[list[str], bool]:
        """The next attempt's receivers, and whether they are sent deltas."""
        self._applied = {peer: source for peer, source in self._applied.items() if peer in self._member.peers}
        stale = self._stale_peers()
        have_base = [peer for peer in stale if self._applied.get(peer) is self._base and peer not in self._needs_full]
        if self._base and have_base:
            return have_base, True
        together = [peer for peer in stale if self._attempts[peer] < _MAX_ATTEMPTS - 1]
        # A receiver's last attempt is made alone, so that it is never evicted for another's fault.
        return together or stale[:1], False

    def _placed(self, peers: list[str]) -> tuple[torch.device, dict[str, str | None]]:
        """Where the buckets will be, and the place of each of `peers` that can take them there."""
        known = self._member.peers
        on_gpus = {peer: gpu for peer in peers if (gpu := known[peer]["gpu"]) and not self._attempts[peer]}
        # Outside a publish the trainer runs collectives, and two NCCL communicators at once can deadlock.
        if self._gpu and self._publishing and on_gpus:
            return self._gpu, on_gpus
        # Each retry falls back on something plainer: gloo in place of NCCL, and then in place of shared memory too.
        return HOST, {peer: known[peer]["node"] if self._attempts[peer] < 2 else None for peer in peers}

    def _take_checksums(self, source: Source) -> None:
        with self._ranks.reserved():
            if source is self._newest:
                slot = allocate(source.layout.largest_bucket, self._gpu or HOST)
                with self._ranks.reading(slot.device, with_base=False) as reader:
                    for number in range(len(source.layout.buckets)):
                        read_bucket(source, number, reader, slot)

    def _broadcast(
        self, source: Source, device: torch.device, places: dict[str, str | None], *, delta: bool
    ) -> dict[str, Outcome]:
        route = self._route_to(places, slot_bytes(source.layout), device)

        def send(check_receivers: Callable[[], None]) -> int:
            def check() -> None:
                if source is not self._newest:
                    raise TransferError("a newer version has taken this one's place")
                check_receivers()

            route.connect(check)
            with self._ranks.reserved():
                check()
                with self._ranks.reading(device, with_base=delta) as reader:
                    try:
                        return send_version(route, source, reader, delta=delta, check=check)
                    except ChangedError:
                        with self._member.changed:
                            self._newest = None  # Whoever lacks it waits for the next version.
                        raise

        invite = {
            "kind": "invite",
            "weights": source.version,
            "route": route.key,
            "slot_bytes": route.slot_bytes,
            "manifest_bytes": len(source.layout.manifest),
            "on_gpu": device != HOST,
            "as_deltas": delta,
            "keep": self._delta,
        }
        attempt = Attempt(self._member, self._seats)
        outcomes = attempt.run(invite, send)
        if attempt.broken:
            self._close_route()
        if source is self._newest:
            self._bytes_sent += attempt.bytes_sent
        return outcomes

    def _route_to(self, places: dict[str, str | None], size: int, device: torch.device) -> Route:
        route = self._route
        if route is None or (self._places, route.slot_bytes, route.device) != (places, size, device):
            self._close_route()
            seat, self._seats = plan_seats(self._member.node if device == HOST else self._member.gpu, places)
            route = Route(self._member.client, f"transfer/{secrets.token_hex(8)}", seat, size, device)
            self._route, self._places = route, places
        return route

    def _close_route(self) -> None:
        if self._route:
            self._route.close()
            self._member.client.call("clear", prefix=self._route.key)
            self._route = None

    def _record(self, peer: str, name: str, outcome: Outcome, source: Source, *, counts: bool) -> None:
        member = self._member
        with member.changed:
            if outcome.kind == "applied":
                self._applied[peer] = source
                self._needs_full.discard(peer)
                self._failures.pop(name, None)  # A restarted receiver clears the failure of the one it replaced.
                return
            if peer not in member.peers:  # It closed, or a receiver of the same name replaced it.
                return
            if outcome.kind == "retry":
                self._needs_full.add(peer)
                self._attempts[peer] += counts and source is self._newest
                if self._attempts[peer] < _MAX_ATTEMPTS:
                    logger.info("Sending weights to '%s' again: %s", name, outcome.cause)
                    return
            cause = outcome.cause if outcome.kind == "failed" else f"failed {_MAX_ATTEMPTS} transfers: {outcome.cause}"
            self._failures[name] = cause
        logger.warning("Evicting '%s' from weight sync: it %s", name, cause)
        member.client.call("evict", peer=member.id, target=peer, reason=f"it {cause}")
        member.refresh()
