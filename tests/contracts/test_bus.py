"""What every `SampleBus` does. To add one, have the `shared_bus` fixture yield it."""

import asyncio

import numpy as np
import pytest

from relax_core import Group, Prompt, Sample, Status
from relax_core.embedded.bus import MemoryBus
from relax_core.seams.bus import read_step

TRANSFER_QUEUES = {
    "one_unit": ("SimpleStorage", {}),
    "ray_store": ("RayStore", {}),
    "two_units": ("SimpleStorage", {"num_data_storage_units": 2}),
}


@pytest.fixture(
    scope="module", params=["memory", *(pytest.param(name, marks=pytest.mark.ray) for name in TRANSFER_QUEUES)]
)
def shared_bus(request):
    """Gives each test its bus. One that is slow to start is shared, and cleared after each."""
    if request.param == "memory":
        yield MemoryBus
        return
    cluster = request.getfixturevalue("cluster")
    from relax_core.cluster.bus.client import TransferQueueBus
    from relax_core.cluster.bus.service import bus_service
    from relax_core.cluster.runtime import RayRuntime

    runtime = RayRuntime(start_timeout=240)
    service = bus_service(runtime, cluster.nodes, *TRANSFER_QUEUES[request.param])
    asyncio.run(service.start())
    bus = TransferQueueBus(runtime)
    yield lambda: bus
    asyncio.run(bus.disconnect())
    asyncio.run(service.stop())


@pytest.fixture
def run(shared_bus):
    async def with_bus(scenario):
        bus = shared_bus()
        async with asyncio.timeout(120):
            try:
                await scenario(bus)
            finally:
                await asyncio.gather(bus.clear(1), bus.clear(2))

    return lambda scenario: asyncio.run(with_bus(scenario))


def group(group_id):
    prompt = Prompt(tokens=[1, 2], text="hi", label={"answer": 4}, metadata={"row": 3}, source="sums")
    good, failed = (Sample.from_prompt(prompt, group_id=group_id, trajectory_id=i) for i in range(2))
    good.append_sampled([7, 8], [-0.5, -1.5], [3, 4], np.arange(24, dtype=np.int8).reshape(4, 3, 2))
    good.reward, good.response = 0.25, "four"
    failed.status, failed.error = Status.FAILED, "timeout: too slow"
    return Group(group_id, [good, failed])


def column(value):
    return [np.full(length, value, dtype=np.float32) for length in (4, 2)]


def ids(groups):
    return [group.id for group in groups]


async def waiting_get(bus, *args):
    """A `get` that has had the time of a few round trips to return, and has not."""
    task = asyncio.create_task(bus.get(*args))
    for _ in range(5):
        await bus.clear(999)
        await asyncio.sleep(0)
    assert not task.done()
    return task


def test_bus_returns_a_group_whole_with_its_failed_samples(run):
    async def scenario(bus):
        await bus.put(1, group(5))
        (got,) = await bus.get(1, "reader")
        assert got.id == 5
        for sample, expected in zip(got.samples, group(5).samples, strict=True):
            np.testing.assert_equal(vars(sample), vars(expected))
            assert sample.status is expected.status
            assert (sample.tokens.dtype, sample.loss_mask.dtype) == (np.int64, np.bool_)

    run(scenario)


def test_bus_adds_routed_experts_in_their_own_shape_and_type(run):
    async def scenario(bus):
        experts = [np.full((4, 3, 2), 300, dtype=np.int16), np.empty((2, 0, 0), dtype=np.int8)]
        await bus.put(1, group(5))
        await bus.write(1, 5, "routed_experts", experts)
        (got,) = await bus.get(1, "reader", ["routed_experts"])
        for sample, expected in zip(got.samples, experts, strict=True):
            np.testing.assert_array_equal(sample.routed_experts, expected, strict=True)

    run(scenario)


def test_bus_gives_each_reader_every_group_once(run):
    async def scenario(bus):
        await bus.put(1, group(9))
        assert ids(await bus.get(1, "early")) == [9]
        await bus.put(1, group(2))
        await bus.seal(1)
        assert ids(await read_step(bus, 1, "early")) == [2]
        assert ids(await read_step(bus, 1, "late")) == [2, 9]
        assert await bus.get(1, "late") == []

    run(scenario)


def test_bus_holds_a_group_back_until_it_has_every_named_field(run):
    async def scenario(bus):
        for group_id in (0, 1):
            await bus.put(1, group(group_id))
            await bus.write(1, group_id, "advantages", column(group_id))
        await bus.seal(1)
        fields = ["advantages", "log_probs"]
        for group_id in (1, 0):
            reading = await waiting_get(bus, 1, "actor", fields)
            await bus.write(1, group_id, "log_probs", column(-2))
            (got,) = await reading
            np.testing.assert_equal([sample.advantages for sample in got.samples], column(group_id))
            np.testing.assert_equal([sample.log_probs for sample in got.samples], column(-2))
        assert await bus.get(1, "actor", fields) == []

    run(scenario)


def test_bus_wakes_every_waiting_reader_on_put_and_on_seal(run):
    async def scenario(bus):
        readers = [await waiting_get(bus, 1, name) for name in "ab"]
        await bus.put(1, group(0))
        assert [ids(await reader) for reader in readers] == [[0], [0]]
        readers = [await waiting_get(bus, 1, name) for name in "ab"]
        await bus.seal(1)
        assert [await reader for reader in readers] == [[], []]

    run(scenario)


def test_bus_keeps_steps_apart(run):
    async def scenario(bus):
        await bus.put(2, group(0))
        await bus.seal(1)
        assert await bus.get(1, "reader") == []
        await bus.clear(1)
        await bus.put(2, group(1))
        await bus.seal(2)
        assert ids(await read_step(bus, 2, "reader")) == [0, 1]

    run(scenario)


def test_bus_clear_forgets_groups_fields_seal_and_cursors(run):
    async def scenario(bus):
        for group_id in (0, 1):
            await bus.put(1, group(group_id))
        await bus.write(1, 0, "advantages", column(1))
        await bus.seal(1)
        await read_step(bus, 1, "reader")
        await bus.clear(1)
        await bus.put(1, group(0))
        (got,) = await bus.get(1, "reader")
        assert (got.id, got.samples[0].advantages) == (0, None)

    run(scenario)


def test_bus_serves_a_reader_that_waited_across_a_clear(run):
    async def scenario(bus):
        reading = await waiting_get(bus, 1, "reader")
        await bus.clear(1)
        await bus.put(1, group(3))
        assert ids(await reading) == [3]

    run(scenario)


def test_bus_loses_nothing_to_a_cancelled_get(run):
    async def scenario(bus):
        reading = await waiting_get(bus, 1, "reader")
        reading.cancel()
        await asyncio.gather(reading, return_exceptions=True)
        await bus.put(1, group(3))
        assert ids(await bus.get(1, "reader")) == [3]

    run(scenario)


def test_bus_shares_no_field_except_through_write(run):
    async def scenario(bus):
        original = group(0)
        await bus.put(1, original)
        original.samples[0].reward = 8.0
        (await bus.get(1, "first"))[0].samples[0].reward = 9.0
        assert (await bus.get(1, "second"))[0].samples[0].reward == 0.25

    run(scenario)


def test_bus_refuses_a_repeated_group_and_a_sealed_step(run):
    async def scenario(bus):
        await bus.put(1, group(0))
        with pytest.raises(ValueError, match="group 0"):
            await bus.put(1, group(0))
        await bus.seal(1)
        with pytest.raises(ValueError, match="sealed"):
            await bus.put(1, group(1))
        assert ids(await read_step(bus, 1, "reader")) == [0]

    run(scenario)


@pytest.mark.parametrize("values", [column(1)[:1], column(1)[::-1]], ids=["too_few", "misaligned"])
def test_bus_refuses_a_misshapen_field_whole(run, values):
    async def scenario(bus):
        await bus.put(1, group(0))
        with pytest.raises(ValueError, match="advantages"):
            await bus.write(1, 0, "advantages", values)
        assert (await bus.get(1, "reader"))[0].samples[0].advantages is None

    run(scenario)


def test_bus_counts_a_steps_groups_until_it_is_cleared(run):
    async def scenario(bus):
        assert await bus.count(1) == 0
        for step, group_id in [(1, 0), (1, 1), (2, 0)]:
            await bus.put(step, group(group_id))
        await bus.get(1, "reader")
        assert (await bus.count(1), await bus.count(2)) == (2, 1)
        await bus.clear(1)
        assert (await bus.count(1), await bus.count(2)) == (0, 1)

    run(scenario)


def test_bus_reads_only_the_fields_and_parts_that_are_named(run):
    async def scenario(bus):
        await bus.put(1, group(0), group(1))
        for group_id in (0, 1):
            await bus.write(1, group_id, "advantages", column(2))
        await bus.write(1, 1, "ref_log_probs", column(3))
        (summary,) = await bus.get(1, "driver", ["advantages"], parts=["text"], after=["ref_log_probs"])
        sample = summary.samples[0]
        assert (summary.id, sample.response, sample.reward, sample.response_length) == (1, "four", 0.25, 2)
        assert (sample.tokens.size, sample.routed_experts, sample.ref_log_probs) == (0, None, None)
        np.testing.assert_equal(sample.advantages, column(2)[0])

        (share,) = await bus.read(1, [summary.row], ["ref_log_probs"], parts=["tokens"])
        sample = share.samples[0]
        assert (sample.tokens.tolist(), sample.response, sample.advantages) == ([1, 2, 7, 8], "", None)
        np.testing.assert_equal([sample.ref_log_probs for sample in share.samples], column(3))

    run(scenario)


def test_bus_shares_out_groups_among_readers_of_one_name(run):
    async def scenario(bus):
        async def replica():
            batches = []
            while groups := await bus.get(1, "reference", limit=2):
                for got in groups:
                    for sample, values in zip(got.samples, column(got.id), strict=True):
                        sample.ref_log_probs = values
                await bus.write_back(1, groups, "ref_log_probs")
                batches.append(ids(groups))
                await asyncio.sleep(0.01)
            return batches

        await bus.put(1, *map(group, range(9)))
        await bus.seal(1)
        first, second = await asyncio.gather(replica(), replica())
        assert first
        assert second
        assert sorted(first + second) == [[0, 1], [2, 3], [4, 5], [6, 7], [8]]
        written = await read_step(bus, 1, "actor", ["ref_log_probs"])
        assert [got.samples[1].ref_log_probs[0] for got in written] == list(range(9))

    run(scenario)


def test_bus_loses_nothing_to_a_get_cancelled_as_it_is_served(run):
    async def scenario(bus):
        await bus.put(1, group(3))
        await bus.seal(1)
        reading = asyncio.create_task(bus.get(1, "reader"))
        await asyncio.sleep(0)
        reading.cancel()
        await asyncio.wait([reading])
        served = [] if reading.cancelled() else reading.result()
        assert ids(served + await read_step(bus, 1, "reader")) == [3]

    run(scenario)


def test_bus_streams_whole_groups_through_a_writer_to_several_readers(run):
    async def scenario(bus):
        async def produce():
            await asyncio.gather(*(bus.put(1, group(group_id)) for group_id in reversed(range(30))))
            await bus.seal(1)

        async def annotate():
            while ready := await bus.get(1, "advantages"):
                await asyncio.gather(*(bus.write(1, got.id, "advantages", column(got.id)) for got in ready))

        readers = [read_step(bus, 1, name, ["advantages"]) for name in "ab"]
        *results, _, _ = await asyncio.gather(*readers, annotate(), produce())
        for groups in results:
            assert ids(groups) == list(range(30))
            assert all(sample.group_id == sample.advantages[0] == got.id for got in groups for sample in got.samples)

    run(scenario)
