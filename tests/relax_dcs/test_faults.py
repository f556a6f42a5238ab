import signal
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
import torch

from relax_dcs import DcsError, SyncError, attempt, channel, frames
from relax_dcs.snapshot import Blocks


def weights(value):
    return {"weight": torch.full((100_000,), float(value))}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def skip_time(monkeypatch):
    """`skip_time(seconds)` advances the clock that times transfers and replies, so that no test waits one out."""
    skipped = []
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(skipped), sleep=time.sleep)
    for module in (attempt, channel):
        monkeypatch.setattr(module, "time", clock)
    return skipped.append


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("SIGKILL", "lost its connection"),
        ("SIGSTOP", "sent no heartbeat for 300 s"),
        ("SIGSTOP", "did not answer within 120 s"),
    ],
)
def test_faults_survivors_get_the_version_and_the_victim_is_named(
    new_cluster, spawn, warm_python, skip_time, monkeypatch, fault, cause
):
    cluster, collect = new_cluster(heartbeat_timeout=300), attempt.Attempt._collect_replies
    process = spawn(cluster, "receiver", fault)
    assert process.stdout.readline() == "ready\n"
    victim = psutil.Process(warm_python.real_pid(process.pid))
    [entry] = cluster.coordinator._server.registry._peers.values()

    def collect_and_let_the_time_out_pass(self):
        collect(self)
        if fault == "SIGSTOP" and len(self._peers) == 4 and victim.status() == psutil.STATUS_STOPPED:
            if "heartbeat" in cause:
                entry.last_seen -= 301
            elif not self.broken or len(self._outcomes) == 3:  # First the transfer stalls, then the victim's reply.
                skip_time(121)

    monkeypatch.setattr(attempt.Attempt, "_collect_replies", collect_and_let_the_time_out_pass)
    # Three, so that gloo relays to one of them through the victim.
    survivors = [cluster.model(name, timeout=3600) for name in "abc"]
    sender = cluster.sender(delta=True, timeout=120)
    sender.publish(1, weights(1).items())
    began = time.monotonic()
    with pytest.raises(SyncError, match=rf"version 2 .*time-out 120 s.*'victim' {cause}") as caught:
        sender.publish(2, weights(2).items())
    assert time.monotonic() - began < 60
    assert caught.value.peers == ("victim",)
    assert cluster.names() == ["a", "b", "c", "sender"]
    sender.publish(3, weights(3).items())
    for model in survivors:
        assert model.versions == [1, 2, 3]
        model.assert_serves(3, weights(3))


def test_faults_a_receiver_outlives_a_sender_killed_in_mid_sync(cluster, spawn):
    model = cluster.model("engine")
    assert spawn(cluster, "sender").wait(240) == -signal.SIGKILL
    model.assert_serves(1, weights(1))
    cluster.sender(delta=True).publish(0, weights(7).items())
    model.assert_serves(0, weights(7))
    assert (model.versions, model.receiver.version, model.receiver.error) == ([1, 0], 0, None)


def test_faults_a_failed_apply_evicts_only_that_receiver(cluster):
    def fail(*_):
        raise MemoryError("no room")

    bad, good = cluster.receiver("bad", fail), cluster.model("good")
    with pytest.raises(SyncError, match=r"'bad' could not apply version 1 \(MemoryError: no room\)"):
        cluster.sender().publish(1, weights(1).items())
    assert (good.versions, bad.version) == ([1], None)
    eventually(lambda: "no room" in str(bad.error))


def test_faults_a_stuck_apply_times_out(cluster, skip_time):
    def stuck(*_):
        while not release.wait(0.02):
            skip_time(61)

    release = threading.Event()
    cluster.receiver("stuck", stuck)
    try:
        with pytest.raises(SyncError, match=r"'stuck' did not answer within 60 s.*restart it"):
            cluster.sender(timeout=60).publish(1, weights(1).items())
    finally:
        release.set()


def test_faults_a_corrupt_delta_is_never_applied_and_the_whole_is_sent(cluster, monkeypatch):
    model, sender = cluster.model("engine"), cluster.sender(delta=True)
    sender.publish(1, weights(1).items())
    monkeypatch.setattr(frames, "apply_delta", lambda buffer, *_: buffer.fill(0))
    changed = weights(1)
    changed["weight"][5] = 2
    report = sender.publish(2, changed.items())
    assert model.versions == [1, 2]
    model.assert_serves(2, changed)
    assert report.bytes_sent > report.full_bytes


def test_faults_lasting_corruption_is_reported(cluster):
    def flipped_after_hashing():
        yield from weights(1).items()
        sender._broadcaster._newest.blocks[1][0] ^= 1

    sender = cluster.sender()
    sender.start(1, flipped_after_hashing())
    model = cluster.model("engine")
    with pytest.raises(SyncError, match="'engine' failed 3 transfers: the weights did not match their checksum"):
        sender.finish()
    assert model.versions == []


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ([0, 2**50, 0, 1, 2**50, 0, 2**50], "do not fit in the receiver's host memory"),
        ([0, 64, 0, 1, 2**50, 0, 64], "do not fit in the receiver's host memory"),
        ([1, 2**50, 1, 1, 64, 0, 64], "malformed"),
        ([0, 128, 0, 1, 64, 0, 128], "malformed"),
        ([7, 64, 0, 1, 64, 0, 64], "malformed"),
        ([2, frames.MAX_MANIFEST_BYTES + 1, 0, 0, 0, 0, 0], "67108864 are allowed"),
    ],
)
def test_faults_a_frame_past_its_limit_is_refused_by_its_header(header, cause):
    def broadcast(host):
        assert len(host) == 8 * len(header), "it made room for the payload"
        return SimpleNamespace(host=torch.tensor(header).view(torch.uint8))

    with pytest.raises(DcsError, match=cause):
        frames.receive_snapshot(SimpleNamespace(broadcast=broadcast, wait=lambda *_: None), Blocks(), lambda: None)


def test_faults_a_version_too_large_for_a_receiver_is_reported(cluster, monkeypatch):
    monkeypatch.setattr(frames, "MAX_VERSION_BYTES", 10_000)
    model = cluster.model("engine")
    with pytest.raises(SyncError, match=r"'engine' .* host memory of 10000 bytes"):
        cluster.sender(timeout=5).publish(1, {name: torch.ones(1024) for name in "abc"})
    assert model.versions == []


def test_faults_a_lost_coordinator_is_named(cluster):
    model, sender = cluster.model("engine", timeout=0.2), cluster.sender(timeout=0.2)
    cluster.coordinator.close()
    with pytest.raises(DcsError, match=f"coordinator at {cluster.address.url} did not answer"):
        sender.publish(1, weights(1).items())
    eventually(lambda: cluster.address.url in str(model.receiver.error))
