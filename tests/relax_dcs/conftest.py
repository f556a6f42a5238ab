import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import torch

from relax_dcs import Coordinator, Receiver, Sender


class Model:
    """Records what it is given."""

    def __init__(self):
        self.history = []
        self._changed = threading.Condition()

    def __call__(self, version, named_tensors):
        tensors = {name: tensor.clone() for name, tensor in named_tensors}
        with self._changed:
            self.history.append((version, tensors))
            self._changed.notify_all()

    @property
    def versions(self):
        return [version for version, _ in self.history]

    def assert_serves(self, version, expected):
        """Bit for bit. Waits for the version to come."""
        with self._changed:
            assert self._changed.wait_for(lambda: self.versions[-1:] == [version], 90), self.versions
        assert _bits(self.history[-1][1]) == _bits(expected)


def _bits(tensors):
    flat = {name: torch.empty(t.numel(), dtype=t.dtype).copy_(t.flatten()) for name, t in tensors.items()}
    return [(name, t.dtype, t.shape, flat[name].view(torch.uint8).numpy().tobytes()) for name, t in tensors.items()]


class Cluster:
    """A coordinator and its peers, all closed when the test ends."""

    def __init__(self, stack, **options):
        self._stack = stack
        self.coordinator = stack.enter_context(Coordinator(**options))
        self.address = self.coordinator.address

    def sender(self, **options):
        return self._stack.enter_context(Sender(self.address, **{"bucket_bytes": 4096, "timeout": 60, **options}))

    def receiver(self, name, apply, **options):
        return self._stack.enter_context(Receiver(self.address, name, apply, **options))

    def model(self, name, **options):
        model = Model()
        model.receiver = self.receiver(name, model, **options)
        return model

    def names(self):
        return sorted(peer.name for peer in self.coordinator.peers())


@pytest.fixture
def new_cluster():
    with ExitStack() as stack:
        yield lambda **options: Cluster(stack, **options)


@pytest.fixture
def cluster(new_cluster):
    return new_cluster()


@pytest.fixture(scope="session")
def fork_server():
    """Sends a command to `peer_process.py` and returns its answer."""
    command = [sys.executable, Path(__file__).with_name("peer_process.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def request(*words):
            print(*words, file=server.stdin, flush=True)
            return int(server.stdout.readline())

        yield request


@pytest.fixture
def spawn(fork_server):
    """`spawn(role, cluster, ...)` starts a peer, which is killed when the test ends. It has an `exit_code()`."""
    processes = []

    def start(role, cluster, *arguments):
        processes.append(process := psutil.Process(fork_server(role, cluster.address.url, *arguments)))
        process.exit_code = lambda: fork_server("wait", process.pid)
        return process

    yield start
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
