"""What the LLM trainer's adapter adds to the weight-sync contract."""

import asyncio
from unittest.mock import MagicMock

import pytest
import torch

from relax_backends.weight_sync import DcsSync
from relax_core.device import on_device
from relax_core.errors import RunError, ServiceLostError
from relax_core.roles.log_probs import ReplicaActorFwd
from relax_dcs import DcsError


class Failing:
    async def update_weights(self, version, tensors):
        raise RuntimeError("out of memory")


def test_dcs_sync_names_a_lost_receiver_at_both_ends(cluster):
    async def scenario():
        sync = DcsSync(cluster.address)
        await asyncio.to_thread(sync.subscribe, "engine", Failing(), loop=asyncio.get_running_loop())
        sync.check()
        with pytest.raises(ServiceLostError, match="out of memory") as sending:
            await sync.publish(1, list)
        with pytest.raises(ServiceLostError, match="out of memory") as receiving:
            await keep_checking(sync)
        assert sending.value.names == receiving.value.names == ("engine",)
        await sync.close()

    async def keep_checking(sync):
        for _ in range(3000):
            sync.check()
            await asyncio.sleep(0.02)

    asyncio.run(scenario())


def test_dcs_sync_reports_a_missing_coordinator_as_a_run_error(cluster):
    cluster.coordinator.close()
    with pytest.raises(RunError, match="coordinator"):
        asyncio.run(DcsSync(cluster.address, timeout=0.2).publish(1, list))


class Recording:
    def __init__(self):
        self.versions = asyncio.Queue()

    async def update_weights(self, version, tensors):
        self.versions.put_nowait((version, await on_device(lambda: {name: each.tolist() for name, each in tensors})))


def test_dcs_sync_keeps_a_copy_for_late_joiners_even_if_a_receiver_failed(cluster):
    async def scenario():
        sending, receiving, weight = DcsSync(cluster.address), DcsSync(cluster.address), torch.ones(2)
        receiving.subscribe("engine", Failing())
        with pytest.raises(ServiceLostError):
            await sending.publish(1, {"weight": weight}.items, "afterwards")
        weight.zero_()
        receiving.subscribe("engine", restarted := Recording())
        assert await asyncio.wait_for(restarted.versions.get(), 60) == (1, {"weight": [1, 1]})
        await asyncio.gather(sending.close(), receiving.close())

    asyncio.run(scenario())


def test_replica_claims_no_version_after_a_stream_that_broke_off():
    def broken():
        yield "weight", torch.ones(1)
        raise DcsError("broke off")

    async def scenario():
        context = MagicMock()
        context.models.replica().load_weights = list
        replica = ReplicaActorFwd(context)
        await replica.update_weights(1, [])
        with pytest.raises(DcsError):
            await replica.update_weights(2, broken())
        return await replica.heartbeat()

    assert asyncio.run(scenario())["version"] not in (1, 2)
