import secrets
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from types import SimpleNamespace

import psutil
import pytest
import torch

from relax_dcs import DcsError, SyncError, attempt, channel, frames, ring, route
from relax_dcs.buffers import weighted_sum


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
    for module in (attempt, channel, ring):
        monkeypatch.setattr(module, "time", clock)
    return skipped.append


@pytest.mark.parametrize(
    ("fault", "node", "cause"),
    [
        ("SIGKILL", "", "lost its connection"),
        ("SIGKILL", "x", "lost its connection"),
        ("SIGSTOP", "x", "sent no heartbeat for 300 s"),
        ("SIGSTOP", "", "did not answer within 120 s"),
        ("SIGSTOP", "x", "did not answer within 120 s"),
    ],
)
def test_faults_survivors_get_the_version_and_the_victim_is_named(
    new_cluster, spawn, warm_python, skip_time, monkeypatch, fault, node, cause
):
    cluster, collect = new_cluster(heartbeat_timeout=300), attempt.Attempt._collect_replies
    process = spawn(cluster, "receiver", fault, node)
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
    # A victim on node x relays to the first through shared memory, and to the last through gloo.
    survivors = [cluster.model(name, timeout=3600, node=on, stream=True) for name, on in ("ax", "by", "cz")]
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


def test_faults_a_stream_raises_when_its_sender_is_killed(cluster, spawn):
    seen = []

    def apply(version, tensors):
        with suppress(DcsError):  # Swallowing it must not make the version count as applied.
            seen.extend((version, name) for name, _ in tensors)
            return
        seen.append((version, "broke off"))

    receiver = cluster.receiver("engine", apply, stream=True)
    assert spawn(cluster, "sender").wait(240) == -signal.SIGKILL
    eventually(lambda: len(seen) == 2)
    assert (seen, receiver.version) == ([(1, "weight"), (2, "broke off")], 1)


def test_faults_a_stream_that_fails_half_way_evicts_only_its_receiver(cluster):
    def fail(_, tensors):
        next(tensors)
        raise MemoryError("no room")

    tensors = {str(index): torch.rand(1024) for index in range(30)}
    for index in range(3):  # Each relays to the rest, so they fail one attempt after another.
        cluster.receiver(f"bad-{index}", fail, stream=True, node="x")
    good = [cluster.model(name, stream=True, node=node) for name, node in ("ax", "by")]
    with pytest.raises(SyncError, match="no room") as caught:
        cluster.sender().publish(1, tensors)
    assert caught.value.peers == ("bad-0", "bad-1", "bad-2")
    for model in good:
        model.assert_serves(1, tensors)


def test_faults_gloo_takes_over_where_memory_cannot_be_shared(cluster, monkeypatch):
    def refuse():
        raise OSError("not supported")

    monkeypatch.setattr(ring, "_anonymous_file", refuse)
    model = cluster.model("engine")
    cluster.sender().publish(1, weights(1))
    model.assert_serves(1, weights(1))


def test_faults_a_reader_with_the_wrong_secret_gets_no_memory():
    name, host = secrets.token_hex(8), torch.device("cpu")
    writer = ring.Writer([name, "right"], 1, 64, host, 30)
    stranger, reader = (ring.Reader([name, secret], host, 30) for secret in ("wrong", "right"))
    with ThreadPoolExecutor(1) as pool, closing(writer), closing(stranger), closing(reader):
        connected = pool.submit(writer.connect, lambda: None)
        with pytest.raises(DcsError, match="dropped out"):
            stranger.connect(lambda: None)
        reader.connect(lambda: None)
        connected.result()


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


@pytest.mark.parametrize("stream", [False, True])
def test_faults_lasting_corruption_is_reported(cluster, monkeypatch, stream):
    send = route.Route.send

    def flipped_after_hashing(self, header, slot, **options):
        slot[0] ^= header.size == 4096
        send(self, header, slot, **options)

    monkeypatch.setattr(route.Route, "send", flipped_after_hashing)
    model = cluster.model("engine", stream=stream)
    with pytest.raises(SyncError, match="'engine' failed 3 transfers: the weights did not match their checksum"):
        cluster.sender().publish(1, weights(1))
    assert model.versions == []


def test_faults_the_checksum_for_gpus_notices_flipped_bits_and_moved_words():
    data = torch.randint(256, (64,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    variants = [data, data.roll(8)]
    for places in [*([index] for index in range(64)), [7, 15], [0, 8]]:
        for bit in (1, 128):
            variants.append(flipped := data.clone())
            flipped[places] ^= bit
    assert len({weighted_sum(variant) for variant in variants}) == len(variants)


@pytest.mark.parametrize("size", [2**50, -1])
def test_faults_a_delta_past_its_slot_is_refused_and_the_whole_is_sent(cluster, monkeypatch, caplog, size):
    def misannounced(self, tensor):
        is_size = tensor.dtype is torch.int64 and not self._rank
        return broadcast(self, torch.tensor([size]) if is_size else tensor)

    caplog.set_level("INFO", "relax_dcs")
    broadcast = channel.Channel.broadcast
    monkeypatch.setattr(channel.Channel, "broadcast", misannounced)
    model, sender = cluster.model("engine", node="x"), cluster.sender(delta=True)
    for version in (1, 2):
        sender.publish(version, weights(version))
    model.assert_serves(2, weights(2))
    assert "size is past its limit" in caplog.text


def test_faults_a_manifest_past_its_limit_is_refused(cluster, monkeypatch):
    monkeypatch.setattr(frames, "MAX_MANIFEST_BYTES", 10)
    cluster.model("engine")
    with pytest.raises(SyncError, match="10 are allowed"):
        cluster.sender().publish(1, weights(1))


def test_faults_a_version_too_large_for_a_receiver_is_reported(cluster, monkeypatch):
    monkeypatch.setattr(frames, "MAX_VERSION_BYTES", 300_000)
    model = cluster.model("engine")
    with pytest.raises(SyncError, match=r"'engine' .* host memory of 300000 bytes"):
        cluster.sender(timeout=5).publish(1, {name: torch.ones(30_000) for name in "abc"})
    assert model.versions == []


def test_faults_a_lost_coordinator_is_named(cluster):
    model, sender = cluster.model("engine", timeout=0.2), cluster.sender(timeout=0.2)
    cluster.coordinator.close()
    with pytest.raises(DcsError, match=f"coordinator at {cluster.address.url} did not answer"):
        sender.publish(1, weights(1).items())
    eventually(lambda: cluster.address.url in str(model.receiver.error))
