"""Several ranks that each send their own shards."""

import threading
from itertools import product

import pytest
import torch

from relax_dcs import DcsError, Shards, SyncError
from relax_dcs.assembly import Assembly
from relax_dcs.layout import Entry, Layout

RANKS = 4


def model(seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"rows": (301, 33), "columns": (70, 41), "experts": (6, 20, 35), "short": (3,), "empty": (0, 2)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def split(tensors, dtype=torch.float32):
    """Each rank's views of `tensors`, cut unevenly as FSDP, tensor parallelism and expert parallelism would."""
    cuts = {"columns": (1, 4), "experts": (6, 2, 3)}
    shards = [{} for _ in range(RANKS)]
    for name, tensor in tensors.items():
        counts = (*cuts.get(name, (RANKS,)), 1, 1)
        steps = [max(-(-size // count), 1) for size, count in zip(tensor.shape, counts, strict=False)]
        starts = product(*(range(0, size, step) for size, step in zip(tensor.shape, steps, strict=True)))
        blocks = [(at, tensor[tuple(slice(a, a + n) for a, n in zip(at, steps, strict=True))]) for at in starts]
        for rank in range(RANKS):
            shards[rank][name] = Shards(tensor.shape, dtype, blocks[rank::RANKS])
    return shards


@pytest.mark.parametrize("bucket_bytes", [64, 4096, 1 << 20])
def test_ranks_blocks_arrive_as_whole_tensors_in_the_dtype_asked_for(cluster, bucket_bytes):
    receivers = [cluster.model("near", stream=True), cluster.model("far", node="x")]
    ranks, whole = cluster.ranks(RANKS, bucket_bytes=bucket_bytes), {"scalar": torch.tensor(3), "a": torch.rand(9)}
    for version, dtype in enumerate([torch.bfloat16, torch.bfloat16, torch.float32]):
        tensors = model(version)
        ranks.publish(version, [own | whole for own in split(tensors, dtype)], copy=False)
        for receiver in receivers:
            receiver.assert_serves(version, {name: tensor.to(dtype) for name, tensor in tensors.items()} | whole)


def test_ranks_send_small_deltas(cluster):
    receiver, ranks, tensors = cluster.model("a", stream=True), cluster.ranks(RANKS, delta=True), model()
    ranks.publish(0, split(tensors))
    for version in (1, 2, 3):
        tensors["rows"][version::50, 3] += 1
        report = ranks.publish(version, split(tensors), copy=False)
        receiver.assert_serves(version, tensors)
        assert report.bytes_sent < report.full_bytes / 20


@pytest.mark.parametrize("copy", ["first", "afterwards"])
def test_ranks_serve_a_late_joiner_from_their_copies_while_training_goes_on(cluster, copy):
    ranks, tensors = cluster.ranks(RANKS), model()
    ranks.publish(1, split(tensors), copy=copy == "first")
    for sender in ranks.senders if copy == "afterwards" else ():
        sender.keep()
    for tensor in tensors.values():
        tensor.zero_()
    cluster.model("late", stream=True).assert_serves(1, model())


def test_ranks_serve_a_late_joiner_in_place_until_the_tensors_change(cluster):
    ranks, tensors, broke_off = cluster.ranks(RANKS), model(), threading.Event()
    ranks.publish(1, split(tensors), copy=False)
    early = cluster.model("early")
    early.assert_serves(1, tensors)
    tensors["experts"][-1, -1, -1] += 1
    applied = []

    def apply(version, named_tensors):
        try:
            applied.append((version, {name: tensor.clone() for name, tensor in named_tensors}))
        except DcsError:
            broke_off.set()
            raise

    cluster.receiver("late", apply, stream=True)
    assert broke_off.wait(60)
    ranks.publish(2, split(tensors), copy=False)
    torch.testing.assert_close(applied, [(2, tensors)], rtol=0, atol=0)
    assert early.versions == [1, 2]


def test_ranks_notice_a_change_to_tensors_that_no_receiver_was_sent(cluster):
    sender, tensors = cluster.sender(), model()
    sender.publish(1, tensors, copy=False)
    tensors["rows"][0] += 1
    late = cluster.model("late")
    with pytest.raises(DcsError, match="did not get"):
        late.receiver.wait_for(1, timeout=1)
    sender.publish(2, tensors, copy=False)
    assert late.versions == [2]


def test_ranks_publish_while_a_late_joiner_holds_up_the_last_version(cluster):
    ranks, reading, resume, applied = cluster.ranks(RANKS), threading.Event(), threading.Event(), {}

    def apply(version, named_tensors):
        name, tensor = next(named_tensors)
        first = {name: tensor.clone()}
        reading.set()
        resume.wait(60)
        applied[version] = first | {name: tensor.clone() for name, tensor in named_tensors}

    ranks.publish(1, split(model(1)))
    cluster.receiver("late", apply, stream=True)
    assert reading.wait(60)
    for future in ranks.each(lambda sender, rank: sender.start(2, split(model(2))[rank])):
        future.result()
    resume.set()
    for future in ranks.each(lambda sender, _: sender.finish()):
        future.result()
    torch.testing.assert_close(applied, {2: model(2)}, rtol=0, atol=0)


def test_ranks_go_on_after_a_receiver_fails_half_way(cluster):
    def fail(_, tensors):
        next(tensors)
        raise MemoryError

    cluster.receiver("bad", fail, stream=True)
    good, ranks = cluster.model("good", stream=True), cluster.ranks(RANKS)
    done = ranks.each(lambda sender, rank: sender.publish(1, split(model(1))[rank], copy=False))
    assert [type(future.exception()) for future in done] == [SyncError, *[type(None)] * 3]
    good.assert_serves(1, model(1))
    ranks.publish(2, split(model(2)), copy=False)
    good.assert_serves(2, model(2))


@pytest.mark.parametrize(
    ("rank", "spoil", "cause"),
    [
        (2, {"rows": Shards((301, 33), torch.float32)}, "must cover 'rows' once. They hold 7425 elements"),
        (2, {"rows": Shards((301, 33), torch.float32, [((0, 0), torch.ones(76, 33))])}, "must cover 'rows' once"),
        (3, {"other": torch.ones(1)}, "Rank 3 did not publish the names"),
        (1, {"rows": Shards((301, 33), torch.float32, [((300, 0), torch.ones(2, 33))])}, "Rank 1 could not read"),
        (0, {"rows": Shards((301, 33), torch.float32, [((300, 0), torch.ones(2, 33))])}, "has no block"),
    ],
)
def test_ranks_all_fail_and_send_nothing_if_their_shards_do_not_fit(cluster, rank, spoil, cause):
    receiver, ranks, shards = cluster.model("a"), cluster.ranks(RANKS), split(model())
    shards[rank] |= spoil
    errors = [future.exception() for future in ranks.each(lambda sender, own: sender.publish(1, shards[own]))]
    assert cause in str(errors[0])
    assert all(errors)
    assert receiver.versions == []


def test_ranks_even_shards_are_assembled_in_one_copy_however_many_there_are():
    layout = Layout([Entry(name, torch.bfloat16, (1024, 64)) for name in "ab"], 1 << 20)
    boxes = [[[((2 * rank, 0), (2, 64))]] * 2 for rank in range(512)]
    assert [len(runs) for runs in Assembly(layout, layout.buckets[0], boxes)._runs.values()] == [1, 1]
