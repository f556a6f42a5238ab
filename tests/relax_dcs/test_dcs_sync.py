"""What the LLM trainer's adapter adds to the weight-sync contract."""

import asyncio

import pytest

from relax_backends.weight_sync import DcsSync
from relax_core.errors import RunError, ServiceLostError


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
