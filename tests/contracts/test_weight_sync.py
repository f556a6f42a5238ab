"""What every `WeightSync` does.

To add one, list an async context manager that yields its sending end and its receiving end.
"""

import asyncio
from contextlib import asynccontextmanager, nullcontext

import pytest
import torch

from relax_backends.weight_sync import DcsSync
from relax_core.device import on_device
from relax_core.embedded.weights import InProcessSync
from relax_dcs import Coordinator


@asynccontextmanager
async def dcs(**options):
    with Coordinator() as coordinator:
        sending, receiving = DcsSync(coordinator.address, timeout=30, **options), DcsSync(coordinator.address)
        try:
            yield sending, receiving
        finally:
            await sending.close()
            await receiving.close()


IMPLEMENTATIONS = {
    "in_process": lambda: nullcontext((InProcessSync(),) * 2),
    "dcs": dcs,
    "dcs_delta": lambda: dcs(delta=True, bucket_bytes=64),
}


@pytest.fixture(params=IMPLEMENTATIONS)
def run(request):
    async def with_sync(scenario):
        async with IMPLEMENTATIONS[request.param]() as (sending, receiving), asyncio.timeout(60):
            await scenario(sending, receiving)

    return lambda scenario: asyncio.run(with_sync(scenario))


class Receiver:
    def __init__(self, meanwhile=lambda: None):
        self.versions = {}
        self.meanwhile = meanwhile

    async def update_weights(self, version, tensors):
        received = await on_device(lambda: {name: tensor.clone() for name, tensor in tensors})
        self.meanwhile()
        self.versions[version] = received


def weights(offset=0):
    """A generator, so that a stream shared between two receivers would reach the second one empty."""
    yield "embed.weight", torch.arange(12.0).reshape(3, 4) + offset
    yield "transposed.weight", (torch.arange(6.0).reshape(2, 3) + offset).bfloat16().T
    yield "scalar", torch.tensor(7 + offset)


def test_weight_sync_has_served_every_receiver_exactly_when_publish_returns(run):
    async def scenario(sending, receiving):
        receivers = {"a": Receiver(), "b": Receiver()}
        for name, receiver in receivers.items():
            receiving.subscribe(name, receiver)
        for version in (1, 2, 7):
            await sending.publish(version, lambda version=version: weights(version))
            for receiver in receivers.values():
                torch.testing.assert_close(receiver.versions[version], dict(weights(version)), rtol=0, atol=0)

    run(scenario)


def test_weight_sync_sends_later_versions_to_a_names_new_receiver(run):
    async def scenario(sending, receiving):
        old, new = Receiver(), Receiver()
        await sending.publish(1, weights)
        receiving.subscribe("engine", old)
        await sending.publish(2, weights)
        receiving.subscribe("engine", new)
        await sending.publish(3, weights)
        # A newcomer may first be caught up with the version published before it came.
        assert list(old.versions) in ([2], [1, 2])
        assert list(new.versions) in ([3], [2, 3])

    run(scenario)


def test_weight_sync_lets_a_receiver_join_during_a_publish(run):
    async def scenario(sending, receiving):
        late = Receiver()
        first = Receiver(meanwhile=lambda: receiving.subscribe("late", late))
        receiving.subscribe("first", first)
        await sending.publish(1, weights)
        await sending.publish(2, weights)
        assert list(first.versions) == [1, 2]
        assert 2 in late.versions

    run(scenario)


def test_weight_sync_reports_a_failed_update_and_recovers(run):
    def fail():
        raise RuntimeError("out of memory")

    async def scenario(sending, receiving):
        receiving.subscribe("engine", Receiver(meanwhile=fail))
        with pytest.raises(RuntimeError, match="out of memory"):
            await sending.publish(1, weights)
        receiving.subscribe("engine", restarted := Receiver())
        await sending.publish(1, weights)
        assert list(restarted.versions) == [1]

    run(scenario)
