"""Calls and heartbeats that Ray's processes relay to each other."""

import asyncio
import os
import signal

import pytest

from relax_core.cluster import tree
from relax_core.health import HealthMonitor
from relax_core.seams.runtime import Placement
from relax_core.service import RankedService


class Member:
    def __init__(self, rank):
        self.index, self.open = rank.index, 0

    async def heartbeat(self):
        return {"index": self.index}

    async def open_calls(self):
        return self.open

    async def wait(self, failing):
        if self.index == failing:
            await asyncio.sleep(0.5)
            raise KeyError(failing)
        self.open += 1
        try:
            await asyncio.Event().wait()
        finally:
            self.open -= 1


@pytest.mark.parametrize("count", [1, 8, 9, 1000])
def test_tree_splits_names_into_few_even_branches(count):
    names = list(map(str, range(count)))
    branches = tree.branches(names)
    assert [name for branch in branches for name in branch] == names
    assert len(branches) == min(count, tree.FAN_OUT)
    assert max(map(len, branches)) - min(map(len, branches)) <= 1


@pytest.mark.ray
def test_relayed_calls_reach_all_and_only_the_frozen_relay_is_blamed(cluster, monkeypatch):
    from relax_core.cluster import applications
    from relax_core.cluster.runtime import RayRuntime

    monkeypatch.setattr(tree, "FAN_OUT", 2)
    runtime, sent, send = RayRuntime(start_timeout=240), [], applications.send
    service = RankedService("rank", Member, runtime, [Placement()] * 5)

    async def until_open(counts):
        while await service.call_all("open_calls") != counts:
            await asyncio.sleep(0.05)

    async def scenario():
        monkeypatch.setattr(applications, "send", lambda *args: sent.append(args[1]) or send(*args))
        assert await service.call_all("heartbeat") == [{"index": index} for index in range(5)]
        assert sent.count("call") == 2

        with pytest.raises(KeyError, match="4"):
            await service.call("wait", 4)
        await until_open([0] * 5)
        waiting = asyncio.create_task(service.call("wait", None))
        await until_open([1] * 5)

        reports = []
        health = HealthMonitor(timeout=4, max_restarts=0, on_report=lambda *report: reports.append(report))
        assert (await health.lost([service]), reports) == ([], [("rank", {"index": 0})])
        os.kill(await runtime.pid("rank-2"), signal.SIGSTOP)  # It relays to the last two.
        assert await health.lost([service]) == [service]
        assert service.failure.names == ("rank-2",)
        await asyncio.gather(waiting, return_exceptions=True)
        assert [await runtime.call(name, "open_calls") for name in ("rank", "rank-1", "rank-3", "rank-4")] == [0] * 4

        found = await runtime.whereabouts(["rank-2", "rank-3"])
        assert [each.is_frozen for each in found.values()] == [True, False]
        assert "MainThread" in found["rank-2"].stacks or "Permission" in found["rank-2"].stacks

    async def main():
        try:
            await service.start()
            await asyncio.wait_for(scenario(), 240)
        finally:
            await service.stop()

    asyncio.run(main())


@pytest.mark.ray
@pytest.mark.parametrize("node", ["full", "gone"])
def test_runtime_looks_elsewhere_when_a_process_cannot_have_its_node(cluster, monkeypatch, node):
    from relax_core.cluster import applications, runtime

    asked, deploy = [], applications.deploy
    # The cluster has one node, so the GPU that it lacks is waived once the process may go anywhere.
    monkeypatch.setattr(
        applications,
        "deploy",
        lambda *args: asked.append(args[2].node) or deploy(*args[:2], args[2] if args[2].node else Placement()),
    )
    monkeypatch.setattr(runtime, "_PINNED_SECONDS", 1)
    own = next(iter(cluster.nodes)) if node == "full" else "0" * 56

    async def main():
        service = RankedService("moved", Member, runtime.RayRuntime(start_timeout=240), [Placement(1, node=own)])
        await service.start()
        await service.stop()

    asyncio.run(main())
    assert asked == ([own, None] if node == "full" else [None])
