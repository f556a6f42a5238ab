"""Peers that need a process of their own: `peer_process.py URL ROLE [ARGUMENT...]`."""

import os
import signal
import sys
import threading

import torch
import torch.distributed as dist

from relax_dcs import Address, Receiver, Sender, join_process_group
from relax_dcs.frames import Decoder
from relax_dcs.ring import Writer


def signal_in_mid_transfer(name, owner, method):
    original, calls = getattr(owner, method), iter(range(10))

    def counted(*arguments, **options):
        if next(calls, None) is None:
            os.kill(os.getpid(), signal.Signals[name])
        return original(*arguments, **options)

    setattr(owner, method, counted)


def receiver(address, signal_name, node):
    """Takes one version, and gets the signal during the next."""
    Receiver(
        address, "victim", lambda *_: signal_in_mid_transfer(signal_name, Decoder, "_verified"), node=node or None
    )
    print("ready", flush=True)
    threading.Event().wait(300)


def sender(address):
    """Publishes version 1, and is killed during version 2."""
    trainer = Sender(address, bucket_bytes=4096, delta=True)
    trainer.publish(1, [("weight", torch.ones(100_000))])
    signal_in_mid_transfer("SIGKILL", Writer, "post")
    trainer.publish(2, [("weight", torch.zeros(100_000))])


def shard(address, rank):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

    join_process_group(address, "trainer", int(rank), 2, backend="gloo", timeout=120)
    mesh = init_device_mesh("cpu", (2,))
    whole = torch.arange(35.0).reshape(7, 5)
    tensors = {
        "rows": distribute_tensor(whole, mesh, [Shard(0)]),
        "columns": distribute_tensor(whole.bfloat16(), mesh, [Shard(1)]),
        "one_row": distribute_tensor(whole[:1], mesh, [Shard(0)]),
        "replicated": distribute_tensor(whole, mesh, [Replicate()]),
        "summed": DTensor.from_local(whole / 2, mesh, [Partial()]),
        "plain": whole,
    }
    for version, options in enumerate([{"leader": rank == "0"}, {"rank": int(rank), "world_size": 2}], 1):
        with Sender(address, bucket_bytes=64, **options) as trainer:
            trainer.publish(version, tensors)
    total = torch.ones(1)
    dist.all_reduce(total, group=dist.new_group([0, 1]))
    print(os.environ["GLOO_SOCKET_IFNAME"], int(total))
    dist.destroy_process_group()


if __name__ == "__main__":
    url, role, *arguments = sys.argv[1:]
    {"receiver": receiver, "sender": sender, "shard": shard}[role](Address(url), *arguments)
