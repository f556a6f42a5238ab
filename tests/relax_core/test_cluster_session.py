"""How sessions begin and end. Each driver is a process of its own."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from relax_core import InputError
from relax_core.cluster.session import ray_session

DRIVER = """
import asyncio, os, signal, sys
from relax_core import Group
from relax_core.seams.runtime import Placement
from relax_core.cluster.session import ray_session

class Role:
    async def parent(self):
        return os.getppid()

async def serve(runtime, queue, bus):
    await asyncio.gather(runtime.start("role", Role, Placement()), queue.start())
    await bus.put(1, Group(0, []))
    import ray
    context = ray._private.worker._global_node
    print(context.gcs_address, os.environ["RAY_AUTH_TOKEN"], context.temp_dir, await runtime.pid("role"), flush=True)
    while await asyncio.to_thread(sys.stdin.readline):
        await runtime.call("role", "parent")
        print("groups", await bus.count(1), "signals", *sorted(signals), flush=True)

signals = []
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: signals.append(number))
with ray_session(sys.argv[1] or None, start_timeout=240) as cluster:
    from relax_core.cluster.bus.client import TransferQueueBus
    from relax_core.cluster.bus.service import bus_service
    from relax_core.cluster.runtime import RayRuntime
    runtime = RayRuntime(start_timeout=240)
    queue = bus_service(runtime, cluster.nodes, "SimpleStorage", {})
    asyncio.run(serve(runtime, queue, TransferQueueBus(runtime)))
"""


class Driver:
    def __init__(self, process):
        self.process = process
        line = process.stdout.readline()
        assert line, process.stderr.read()
        self.address, self.token, folder, pid = line.split()
        self.folder, self.role = Path(folder), psutil.Process(int(pid))

    def ask(self):
        print(file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@contextmanager
def driver(address="", **variables):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command, environment = [sys.executable, "-c", DRIVER, address], {**os.environ, **variables}
    with subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes) as process:
        try:
            yield Driver(process)
        finally:
            process.kill()


def alive(processes):
    living = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


def soon_none(leftovers):
    deadline = time.monotonic() + 90
    while leftovers() and time.monotonic() < deadline:
        time.sleep(0.2)
    assert not leftovers()


def actors(processes):
    titles = ("ray::Broker", "ray::ServeRepl", "ray::_Cleaner")
    return {process for process in alive(processes) if process.name().startswith(titles)}


@pytest.mark.ray
def test_session_keeps_signals_and_jobs_apart_and_leaves_nothing_when_killed(tmp_path):
    with driver(HOME=str(tmp_path)) as host:
        os.killpg(host.process.pid, signal.SIGINT)  # As a terminal does.
        os.killpg(host.process.pid, signal.SIGTERM)  # As a job scheduler does.
        assert host.ask() == "groups 1 signals 2 15"

        hosts_own = actors(host.family())
        with driver(host.address, RAY_AUTH_TOKEN=host.token) as guest:
            assert guest.ask() == "groups 1 signals"
            assert len(actors(host.family()) - hosts_own) == 3
        soon_none(lambda: actors(host.family()) - hosts_own)
        assert host.ask() == "groups 1 signals 2 15"

        command, environment = [sys.executable, "-c", DRIVER, host.address], {**os.environ, "RAY_AUTH_TOKEN": "other"}
        refused = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert "InputError: The Ray cluster at" in refused.stderr
        assert "Set RAY_AUTH_TOKEN" in refused.stderr

        family = host.family()
        host.role.suspend()
    soon_none(lambda: alive(family) or host.folder.exists())
    assert not list(tmp_path.glob("*ray*"))


@pytest.mark.ray
def test_session_is_quiet_and_gone_when_its_block_ends():
    with driver() as host:
        family = host.family()
        assert host.process.communicate(timeout=120) == ("", "")
        assert (host.process.returncode, alive(family), host.folder.exists()) == (0, [], False)


@pytest.mark.ray
@pytest.mark.parametrize("listening", [False, True], ids=["closed_port", "another_server"])
def test_session_says_soon_that_there_is_no_cluster(listening):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listening:
            server.listen()
        address, began = f"127.0.0.1:{server.getsockname()[1]}", time.monotonic()
        refusal = pytest.raises(InputError, match=f"No Ray cluster .*{address}.*ray status")
        with refusal, ray_session(address, start_timeout=240):
            pass
    assert time.monotonic() - began < 45


@pytest.mark.ray
@pytest.mark.parametrize("address", ["head", "ray://head:10001", "head:port"])
def test_session_refuses_a_malformed_address(address):
    with pytest.raises(InputError, match="HOST:PORT"), ray_session(address, start_timeout=1):
        pass


def test_session_names_the_extra_that_installs_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match="`ray` extra"), ray_session(None, start_timeout=1):
        pass
