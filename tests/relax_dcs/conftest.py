import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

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


class Ranks:
    """The ranks of one sender, each on a thread."""

    def __init__(self, make, count):
        with ThreadPoolExecutor(count) as pool:
            self.senders = list(pool.map(make, range(count)))

    def each(self, call):
        """The futures of `call(sender, rank)`, once all are done."""
        with ThreadPoolExecutor(len(self.senders)) as pool:
            return [pool.submit(call, sender, rank) for rank, sender in enumerate(self.senders)]

    def publish(self, version, shards, **options):
        """`shards` has each rank's tensors. Returns the leader's report."""
        done = self.each(lambda sender, rank: sender.publish(version, shards[rank], **options))
        return [future.result() for future in done][0]  # noqa: RUF015


class Cluster:
    """A coordinator and its peers, all closed when the test ends."""

    def __init__(self, stack, **options):
        self._stack = stack
        self.coordinator = stack.enter_context(Coordinator(**options))
        self.address = self.coordinator.address

    def sender(self, **options):
        return self._stack.enter_context(Sender(self.address, **{"bucket_bytes": 4096, "timeout": 60, **options}))

    def ranks(self, count, **options):
        return Ranks(lambda rank: self.sender(rank=rank, world_size=count, **options), count)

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


@pytest.fixture
def spawn(warm_python):
    """`spawn(cluster, role, ...)` runs `peer_process.py`. The process is killed when the test ends."""
    with ExitStack() as stack:

        def start(cluster, *arguments):
            command = [sys.executable, Path(__file__).with_name("peer_process.py"), cluster.address.url, *arguments]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            stack.callback(process.kill)
            return process

        yield start
