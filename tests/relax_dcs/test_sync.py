import pytest
import torch

from relax_dcs import DcsError, channel


def weights():
    generator = torch.Generator().manual_seed(0)
    return {
        "large": torch.randn(300, 101, generator=generator).bfloat16(),
        "odd": torch.arange(7, dtype=torch.uint8),
        "transposed": torch.randn(30, 50, generator=generator).T,
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(3),
        "mask": torch.tensor([True, False]),
        "zeros": torch.zeros(9, dtype=torch.float16),
    }


def mixed_models(cluster):
    """On the sender's node and on two others, streaming and not."""
    nodes = {"a": None, "b": None, "c": "x", "d": "x", "e": "x", "f": "y"}
    return [cluster.model(name, node=node, stream=name in "acef") for name, node in nodes.items()]


def test_sync_crosses_to_each_other_node_once(cluster, monkeypatch):
    broadcast, moved = channel.Channel.broadcast, {}

    def counted(self, tensor):
        moved.setdefault(self, []).append(tensor.nbytes)
        return broadcast(self, tensor)

    monkeypatch.setattr(channel.Channel, "broadcast", counted)
    models, sender = mixed_models(cluster), cluster.sender()
    reports = [sender.publish(version, weights()) for version in (1, 2)]
    for model in models:
        assert model.versions == [1, 2]
        model.assert_serves(2, weights())
    # One group of the sender and two nodes serves both versions.
    assert [sum(sizes) for sizes in moved.values()] == [sum(report.bytes_sent for report in reports)] * 3


def test_sync_streams_through_a_few_buckets_of_memory(cluster):
    storages = {}

    def apply(_, tensors):
        for _, tensor in tensors:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()

    cluster.receiver("streams", apply, stream=True)
    cluster.receiver("reads nothing", lambda *_: None, stream=True)
    report = cluster.sender().publish(1, {str(index): torch.ones(1000) for index in range(1000)})
    assert 0 < sum(storages.values()) < report.full_bytes / 10


def test_sync_deltas_are_small_and_bit_exact(cluster):
    models, sender, tensors = mixed_models(cluster), cluster.sender(delta=True), weights()
    first = sender.publish(1, tensors.items())
    assert first.bytes_sent >= first.full_bytes >= sum(tensor.nbytes for tensor in tensors.values())
    for version in (2, 2, 1):
        tensors["zeros"].neg_()
        tensors["large"][version, 5] = float("nan")
        tensors["large"].view(torch.int16)[version, 5] -= version  # Another NaN.
        tensors["transposed"][3, 4] += 1
        assert sender.publish(version, tensors.items()).bytes_sent < first.full_bytes / 20
        for model in models:
            model.assert_serves(version, tensors)
    assert models[0].versions == [1, 2, 2, 1]


def test_sync_deltas_fall_back_when_everything_or_the_layout_changes(cluster):
    model, sender = cluster.model("a"), cluster.sender(delta=True)
    versions = [weights(), {"x": torch.rand(9000)}, {"x": torch.rand(9000)}, {"y": torch.rand(5), **weights()}]
    for version, tensors in enumerate(versions):
        report = sender.publish(version, tensors.items())
        model.assert_serves(version, tensors)
        assert report.bytes_sent < 1.05 * report.full_bytes


def test_sync_serves_a_late_joiner_from_the_snapshot_and_then_deltas(cluster):
    sender, tensors = cluster.sender(delta=True), weights()
    sender.publish(1, tensors.items())
    tensors["large"][0] = 5  # Training goes on.
    late = cluster.model("late")
    late.assert_serves(1, weights())
    sender.publish(2, tensors.items())
    report = sender.publish(3, tensors.items())
    late.assert_serves(3, tensors)
    assert report.bytes_sent < report.full_bytes / 20


def test_sync_ends_wait_for_each_other(cluster):
    sender, model = cluster.sender(), cluster.model("a")
    with pytest.raises(DcsError, match="of 2 receivers"):
        sender.wait_for_receivers(2, timeout=0.01)
    sender.wait_for_receivers(1)
    sender.start(2, weights())
    model.receiver.wait_for(1)
    assert model.versions == [2]
    model.assert_serves(2, weights())
    with pytest.raises(DcsError, match="did not get weight version 3"):
        model.receiver.wait_for(3, timeout=0.01)
    cluster.model("a")
    with pytest.raises(DcsError, match="took its place"):
        model.receiver.wait_for(3)


def test_sync_forgets_a_receiver_that_closed(cluster):
    stays, leaves, sender = cluster.model("stays"), cluster.model("leaves"), cluster.sender()
    sender.publish(1, weights().items())
    leaves.receiver.close()
    sender.publish(2, weights().items())
    assert (stays.versions, leaves.versions, leaves.receiver.error) == ([1, 2], [1], None)


def test_sync_sends_nothing_of_a_stream_that_raises(cluster):
    def broken():
        yield "large", torch.zeros(300, 101, dtype=torch.bfloat16)
        raise KeyError("no such layer")

    model, sender = cluster.model("a"), cluster.sender(delta=True)
    sender.publish(1, weights().items())
    with pytest.raises(KeyError):
        sender.publish(2, broken())
    late = cluster.model("late")
    sender.publish(3, weights().items())
    assert (model.versions, late.versions) == ([1, 3], [3])
    model.assert_serves(3, weights())


def test_sync_passes_to_a_new_sender(cluster):
    model, old = cluster.model("a"), cluster.sender(delta=True)
    old.publish(5, weights().items())
    restored = {"large": torch.ones(300, 101, dtype=torch.bfloat16)}
    cluster.sender(delta=True).publish(5, restored.items())
    with pytest.raises(DcsError, match="newer sender"):
        old.publish(6, weights().items())
    model.assert_serves(5, restored)


def test_sync_takes_dtensors_gathered_or_from_each_rank(cluster, spawn, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    model = cluster.model("engine")
    for rank in [spawn(cluster, "shard", rank) for rank in "01"]:
        assert rank.communicate(timeout=240)[0].split() in (["lo", "2"], ["lo0", "2"])
        assert rank.returncode == 0
    whole = torch.arange(35.0).reshape(7, 5)
    expected = {"rows": whole, "columns": whole.bfloat16(), "one_row": whole[:1]}
    expected |= dict.fromkeys(("replicated", "summed", "plain"), whole)
    model.assert_serves(2, expected)
    torch.testing.assert_close(model.history[0][1], expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("stream", [False, True])
def test_sync_over_nccl(cluster, caplog, stream):
    if torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a device for each end")
    caplog.set_level("INFO", "relax_dcs")
    model, sender = cluster.model("a", device="cuda:1", stream=stream), cluster.sender(backend="nccl")
    tensors = {name: tensor.cuda() for name, tensor in weights().items()}
    for version in (1, 2):
        tensors["large"][version] = version
        sender.publish(version, tensors.items(), copy=False)
        model.assert_serves(version, tensors)
        assert model.history[-1][1]["large"].device == torch.device("cuda:1")
    assert "again" not in caplog.text, "it fell back on gloo"
