"""Peers that need a process of their own: `peer_process.py URL ROLE [ARGUMENT...]`."""

import os
import signal
import sys
import threading

import torch
import torch.distributed as dist

from relax_dcs import Address, Receiver, Sender, join_process_group
from relax_dcs.channel import Channel


def signal_in_mid_transfer(name):
    broadcast, calls = Channel.broadcast, iter(range(10))

    def counted(channel, host):
        if next(calls, None) is None:
            os.kill(os.getpid(), signal.Signals[name])
        return broadcast(channel, host)

    Channel.broadcast = counted


def receiver(address, signal_name):
    """Takes one version, and gets the signal during the next."""
    Receiver(address, "victim", lambda *_: signal_in_mid_transfer(signal_name))
    print("ready", flush=True)
    threading.Event().wait(300)


def sender(address):
    """Publishes version 1, and is killed during version 2."""
    trainer = Sender(address, bucket_bytes=4096, delta=True)
    trainer.publish(1, [("weight", torch.ones(100_000))])
    signal_in_mid_transfer("SIGKILL")
    trainer.publish(2, [("weight", torch.zeros(100_000))])


def shard(address, rank):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    join_process_group(address, "trainer", int(rank), 2, backend="gloo", timeout=120)
    mesh = init_device_mesh("cpu", (2,))
    whole = torch.arange(35.0).reshape(7, 5)
    with Sender(address, bucket_bytes=64, leader=rank == "0") as trainer:
        trainer.publish(
            1,
            {
                "rows": distribute_tensor(whole, mesh, [Shard(0)]),
                "columns": distribute_tensor(whole.bfloat16(), mesh, [Shard(1)]),
                "one_row": distribute_tensor(whole[:1], mesh, [Shard(0)]),
                "replicated": distribute_tensor(whole, mesh, [Replicate()]),
                "plain": whole,
            }.items(),
        )
    total = torch.ones(1)
    dist.all_reduce(total, group=dist.new_group([0, 1]))
    print(os.environ["GLOO_SOCKET_IFNAME"], int(total))
    dist.destroy_process_group()


if __name__ == "__main__":
    url, role, *arguments = sys.argv[1:]
    {"receiver": receiver, "sender": sender, "shard": shard}[role](Address(url), *arguments)
