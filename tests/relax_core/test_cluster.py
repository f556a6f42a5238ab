"""What the Ray runtime and bus do beyond their contracts, on one private cluster."""

import asyncio
import os
import signal
import sys
import time
import uuid
from functools import partial
from pathlib import Path

import pytest

from relax_core import ClusterConfig, Group, InputError, JobConfig, Prompt, RunError, Sample
from relax_core.cluster.loop import role_loop
from relax_core.errors import ServiceLostError
from relax_core.seams.runtime import Placement

pytestmark = pytest.mark.ray


@pytest.fixture
def runtime(cluster):
    from relax_core.cluster.runtime import RayRuntime

    runtime = RayRuntime(start_timeout=240)
    yield runtime
    for name in "ab":
        asyncio.run(runtime.stop(name))


def run(scenario):
    return asyncio.run(asyncio.wait_for(scenario(), 480))


class Probe:
    def __init__(self, peer=None):
        self.peer, self.loop = peer, role_loop()

    async def describe(self):
        print("a", end=" ", file=sys.stderr)
        await asyncio.sleep(1)  # Ray reads the log meanwhile, and must not find half a line.
        print("warning", file=sys.stderr)
        return Path.home(), Path.cwd(), self.loop is asyncio.get_running_loop()

    async def settings(self, *names):
        import ray

        return [os.environ.get(name) for name in names], str(ray.get_runtime_context().runtime_env)

    async def pid(self):
        return os.getpid()

    async def ask_peer(self, method, *args):
        return await getattr(self.peer, method)(*args)


def meet(mine, theirs):
    mine.touch()
    while not theirs.exists():
        time.sleep(0.05)
    return Probe()


def group(group_id):
    return Group(group_id, [Sample.from_prompt(Prompt(tokens=[1, 2]))])


def test_cluster_builds_roles_at_once_in_the_drivers_surroundings(cluster, runtime, tmp_path, capsys):
    async def scenario():
        a, b = tmp_path / "a", tmp_path / "b"
        await asyncio.gather(
            runtime.start("a", partial(meet, a, b), Placement()),
            runtime.start("b", partial(meet, b, a), Placement(node_resource="node:127.0.0.1")),
        )
        assert await runtime.call("a", "describe") == (Path.home(), Path.cwd(), True)
        while not (output := capsys.readouterr()).err:
            await asyncio.sleep(0.1)
        assert output == ("", "[a] a warning\n")

    assert len(cluster.nodes) == 1
    run(scenario)


def test_cluster_gives_roles_the_drivers_hub_and_nccl_settings_outside_the_runtime_env(runtime, monkeypatch):
    import ray

    given = {"HF_TOKEN": "hf_not_a_real_one", "NCCL_DEBUG": "WARN"}
    # The cluster began before these were set, and its node has an interface of its own.
    for name, value in {**given, "NCCL_SOCKET_IFNAME": "eth7", "UNRELATED": "1"}.items():
        monkeypatch.setenv(name, value)

    async def scenario():
        await runtime.start("a", Probe, Placement())
        return await runtime.call("a", "settings", *given, "NCCL_SOCKET_IFNAME", "UNRELATED")

    (*inherited, interface, unrelated), runtime_env = run(scenario)
    assert (inherited, unrelated) == ([given["HF_TOKEN"], "WARN"], None)
    assert interface.startswith("lo")
    assert given["HF_TOKEN"] not in runtime_env
    logs = Path(ray._private.worker._global_node.get_logs_dir_path()).rglob("*")
    assert not [log for log in logs if log.is_file() and given["HF_TOKEN"].encode() in log.read_bytes()]


def test_cluster_refuses_a_node_with_too_little_host_memory(cluster):
    from relax_core.cluster.node_memory import check_host_memory

    layout = JobConfig(resource={"actor": [2, 0], "rollout": [1, 0]}).layout
    check_host_memory(layout, cluster, {"actor": 2**20})
    with pytest.raises(InputError, match=r"node 127\.0\.0\.1 need about 30,720 GiB of host memory"):
        check_host_memory(layout, cluster, {"actor": 10 * 2**40, "rollout": 10 * 2**40})


def test_cluster_lets_a_role_call_one_that_is_started_later_and_again(runtime):
    async def scenario():
        await runtime.start("a", partial(Probe, runtime), Placement())
        for _ in range(2):
            with pytest.raises(ServiceLostError) as raised:
                await runtime.call("a", "ask_peer", "call", "b", "pid")
            assert raised.value.names == ("b",)
            await runtime.start("b", Probe, Placement())
            assert await runtime.call("a", "ask_peer", "call", "b", "pid") == await runtime.pid("b")
            await runtime.stop("b")

    run(scenario)


def test_cluster_says_why_a_start_is_slow_and_keeps_nothing(runtime, tmp_path):
    from ray import serve

    from relax_core.cluster.runtime import RayRuntime

    async def scenario():
        began = time.monotonic()
        await runtime.start("a", Probe, Placement())
        hasty = RayRuntime(start_timeout=2 * (time.monotonic() - began) + 3)
        await runtime.stop("a")
        unplaced, unbuilt = await asyncio.gather(
            hasty.start("engine", Probe, Placement(gpus=1000)),
            hasty.start("actor", partial(meet, tmp_path / "a", tmp_path / "never"), Placement()),
            return_exceptions=True,
        )
        for error, words in [(unplaced, r"engine .* resources .*1000 GPU"), (unbuilt, "actor .* still building")]:
            with pytest.raises(RunError, match=f"{words}.*--service-start-timeout"):
                raise error
        while serve.status().applications:
            await asyncio.sleep(0.2)

    run(scenario)


def test_cluster_bus_outlives_a_role_frees_its_storage_and_admits_only_the_runs_secret(cluster, runtime):
    import zmq
    from transfer_queue.utils.zmq_utils import ZMQMessage, ZMQRequestType
    from zmq.utils import z85

    from relax_core.cluster.bus.client import TransferQueueBus
    from relax_core.cluster.bus.service import bus_service

    def stored_rows(unit, secret):
        """None if the storage unit does not answer."""
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.identity, socket.linger = f"TQ_STORAGE_{uuid.uuid4().hex}".encode(), 0
            if secret:
                socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
                socket.curve_serverkey = zmq.curve_public(z85.encode(secret))
            socket.connect(unit.to_addr("put_get_socket"))
            socket.send_multipart(ZMQMessage.create(ZMQRequestType.GET_METRICS, "test", {}).serialize())
            answers = socket.poll(30_000 if secret == endpoints.secret else 1000)
            return ZMQMessage.deserialize(socket.recv_multipart()).body["active_keys"] if answers else None

    async def scenario():
        nonlocal endpoints
        await asyncio.gather(queue.start(), runtime.start("a", partial(Probe, bus), Placement()))
        waiting = asyncio.create_task(runtime.call("a", "ask_peer", "get", 2, "reader"))
        await runtime.call("a", "ask_peer", "put", 1, group(7))
        os.kill(await runtime.pid("a"), signal.SIGKILL)
        await asyncio.gather(waiting, return_exceptions=True)
        await bus.put(2, group(8))
        assert [(await bus.get(step, "reader"))[0].id for step in (1, 2)] == [7, 8]

        await bus.clear(1)
        endpoints = await queue.call("endpoints")
        (unit,) = endpoints.settings.zmq_info.values()
        assert unit.ip == endpoints.controller.ip == "127.0.0.1"
        assert [stored_rows(unit, secret) for secret in (endpoints.secret, bytes(range(32)), None)] == [1, None, None]
        await bus.disconnect()
        await queue.stop()

    bus, queue, endpoints = TransferQueueBus(runtime), bus_service(runtime, cluster.nodes, "SimpleStorage", {}), None
    run(scenario)


def test_cluster_bus_refuses_an_unknown_storage_and_lists_the_known():
    with pytest.raises(ValueError, match="'SimpleStorage', 'RayStore'"):
        ClusterConfig(bus_storage="Raystore")
