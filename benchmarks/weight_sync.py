"""Weight sync between processes of one machine, as a run uses it: shards read in place, and buckets streamed.

broadcast       Beside one raw gloo broadcast of the same bytes over loopback. Ours starts from the model's separate
                tensors and ends when the receiver has verified them and answered. The peer sends one buffer, already
                flat and reused. Neither copies into a model.
delta_bytes     The model's size over that of a delta, after real AdamW steps.
sender_memory   The model's size over the most that any of 4 ranks' resident memory rises, from before it has a sender
                to the end of three syncs of FSDP2-like shards. Shared memory counts.
costs           No ratio: the fixed costs from which a large cluster's sync can be estimated.
"""

import argparse
import json
import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from xxhash import xxh3_128

from relax_dcs import BUCKET_BYTES, Address, Coordinator, Receiver, Sender, Shards, join_process_group

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEYS = ("broadcast", "delta_bytes", "sender_memory", "costs")
LEARNING_RATE = 1e-6
TIMEOUT = 600.0
WARM_UP = 2
RANKS = 4

Weights = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]


def fingerprint(named_tensors: Iterable[tuple[str, Tensor]]) -> str:
    digest = xxh3_128()
    for name, tensor in named_tensors:
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def raw_buffer(size: int) -> Tensor:
    """From numpy, so that the peer has huge pages."""
    return torch.from_numpy(np.empty(size, np.uint8))


def single_threaded(work: Callable[..., None], *arguments: Any) -> None:
    torch.set_num_threads(1)
    work(*arguments)


@contextmanager
def process(work: Callable[..., None], *arguments: Any) -> Iterator[Connection]:
    """Runs `work(pipe, *arguments)` in another process, and gives this end of the pipe."""
    pipe, other_end = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    child = context.Process(target=single_threaded, args=(work, other_end, *arguments), daemon=True)
    child.start()
    other_end.close()
    try:
        yield pipe
    finally:
        child.kill()
        child.join()


def serve(pipe: Connection, address: Address) -> None:
    """The receiving process. It answers with a fingerprint of each version above 0, which the timed ones are not."""

    def apply(version: int, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        if version:
            pipe.send(fingerprint(named_tensors))

    flat = raw_buffer(0)
    while True:
        command, argument = pipe.recv()
        if command == "receivers":  # They take the places of any earlier ones.
            count, options = argument
            for index in range(count):
                Receiver(address, f"engine-{index}", apply, timeout=TIMEOUT, **options)
        elif command == "group":
            join_process_group(address, "raw", 1, 2, timeout=TIMEOUT)
            flat = raw_buffer(argument)
        else:
            work = dist.broadcast(flat, 0, async_op=True)
            pipe.send("ready")
            work.wait()
        pipe.send("done")


def ask(pipe: Connection, command: str, argument: object = None) -> Any:
    pipe.send((command, argument))
    return pipe.recv()


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def training(name: str) -> Iterator[Weights]:
    """The weights in bf16: as loaded, then after each step on fp32 masters."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    # Masters spread over their rounding intervals, as in mid-run. Fresh from a bf16 checkpoint they all sit at the
    # centres, where the first steps change fewer rounded values and would flatter the deltas.
    generator = torch.Generator().manual_seed(0)
    for master in model.parameters():
        master.data.view(torch.int32).add_(
            torch.randint(-0x7FFF, 0x8000, master.shape, dtype=torch.int32, generator=generator) * (master != 0)
        )
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    while True:
        yield {key: master.detach().bfloat16() for key, master in model.named_parameters()}
        pairs = torch.randint(10, 100, (4, 2), generator=generator).tolist()
        text = " ".join(f"What is {a} + {b}? It is {a + b}." for a, b in pairs)
        tokens = tokenizer(text, return_tensors="pt").input_ids
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def broadcast(address: Address, engine: Connection, weights: Weights, rounds: int, bucket_bytes: int) -> float:
    flat = torch.cat([tensor.flatten() for tensor in weights.values()]).view(torch.uint8)
    flat = raw_buffer(len(flat)).copy_(flat)
    engine.send(("group", len(flat)))
    join_process_group(address, "raw", 0, 2, timeout=TIMEOUT)
    engine.recv()
    ways = {
        "on one node": ({"stream": True}, False),
        "as between nodes, over gloo": ({"stream": True, "node": "another"}, False),
        "on one node, copied at both ends": ({}, True),
    }
    print(f"{f'Sending {len(flat) / 1e6:.0f} MB':<40}{'ms':>8}{'raw ms':>8}{'ratio':>8}")
    ratios = []
    with Sender(address, bucket_bytes=bucket_bytes, timeout=TIMEOUT) as sender:
        for way, (options, copy) in ways.items():
            ask(engine, "receivers", (1, options))
            times = []
            for _ in range(WARM_UP + rounds):
                ours = seconds(partial(sender.publish, 0, weights, copy=copy))
                ask(engine, "raw")
                times.append((ours, seconds(lambda: (dist.broadcast(flat, 0), engine.recv()))))
            ours, raw = map(statistics.median, zip(*times[WARM_UP:], strict=True))
            ratios.append(raw / ours)
            print(f"  {way:<38}{ours * 1e3:>8.0f}{raw * 1e3:>8.0f}{raw / ours:>8.2f}")
    dist.destroy_process_group()
    return ratios[0]


def delta_bytes(
    address: Address, engine: Connection, first: Weights, versions: Iterator[Weights], steps: int
) -> float:
    ask(engine, "receivers", (1, {"stream": True, "node": "another"}))
    sizes = []
    print(f"{'Deltas':<40}{'ms':>8}{'MB':>8}")
    with Sender(address, delta=True, timeout=TIMEOUT) as sender:
        full = sender.publish(0, first).full_bytes
        for step, weights in zip(range(1, steps + 1), versions, strict=False):
            report = sender.publish(step, weights)
            if engine.recv() != fingerprint(weights.items()):
                raise SystemExit(f"The receiver's weights differ from the sender's after step {step}.")
            sizes.append(report.bytes_sent)
            print(f"  {f'step {step}':<38}{report.seconds * 1e3:>8.0f}{report.bytes_sent / 1e6:>8.1f}")
    return full / statistics.mean(sizes)


def rows_of(name: str, shape: tuple[int, ...], rank: int, ranks: int) -> tuple[int, Tensor]:
    """A rank's first row and its rows of a tensor, as FSDP2 splits it. They are random, and the same every time."""
    first = min(rank * (chunk := -(-shape[0] // ranks)), shape[0])
    generator = torch.Generator().manual_seed(xxh3_128(f"{name} {rank}".encode()).intdigest() % 2**63)
    return first, torch.rand(min(chunk, shape[0] - first), *shape[1:], dtype=torch.bfloat16, generator=generator)


def own_shards(shapes: Shapes, rank: int, ranks: int) -> dict[str, Shards]:
    held = {name: rows_of(name, shape, rank, ranks) for name, shape in shapes.items()}
    return {
        name: Shards(shapes[name], rows.dtype, [([first] + [0] * (rows.ndim - 1), rows)])
        for name, (first, rows) in held.items()
    }


def hold_shards(pipe: Connection, address: Address, shapes: Shapes, rank: int) -> None:
    """A rank. It answers with the rise of its peak memory, and then with that once it has also kept a copy."""

    def memory(field: str) -> int:
        with open("/proc/self/status") as status:  # noqa: PTH123
            return next(int(line.split()[1]) << 10 for line in status if line.startswith(field))

    shards, before = own_shards(shapes, rank, RANKS), memory("VmRSS")
    with Sender(address, rank=rank, world_size=RANKS, timeout=TIMEOUT) as sender:
        for version in (0, 0, 1):
            sender.publish(version, shards, copy=False)
        # An earlier peak, if there was one, counts against us.
        in_place = memory("VmHWM") - before
        sender.keep()
        pipe.send((in_place, memory("VmHWM") - before))
        pipe.recv()


def sender_memory(address: Address, engine: Connection, weights: Weights) -> float:
    shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    size = sum(tensor.nbytes for tensor in weights.values())
    ask(engine, "receivers", (1, {"stream": True}))
    with ExitStack() as stack:
        ranks = [stack.enter_context(process(hold_shards, address, shapes, rank)) for rank in range(RANKS)]
        rises = [rank.recv() for rank in ranks]
    whole = ((name, torch.cat([rows_of(name, shapes[name], r, RANKS)[1] for r in range(RANKS)])) for name in shapes)
    if engine.recv() != fingerprint(whole):
        raise SystemExit("The receiver's weights differ from the ranks' shards.")
    print(f"{'Extra peak memory, MB':<40}" + "".join(f"{f'rank {rank}':>8}" for rank in range(RANKS)) + "   ratio")
    for way, peaks in zip(("read in place", "with a copy kept"), zip(*rises, strict=True), strict=True):
        print(f"  {way:<38}" + "".join(f"{peak / 1e6:>8.0f}" for peak in peaks) + f"{size / max(peaks):>8.2f}")
    return size / max(in_place for in_place, _ in rises)


def coordinate(pipe: Connection) -> None:
    with Coordinator(heartbeat_timeout=TIMEOUT) as coordinator:
        pipe.send((coordinator.address, psutil.Process().pid))
        pipe.recv()


def follow(pipe: Connection, address: Address, shapes: Shapes, ranks: int, rounds: int) -> None:
    """Every rank but the leader, as threads."""

    def run(rank: int) -> None:
        sender = Sender(address, bucket_bytes=4096, rank=rank, world_size=ranks, timeout=TIMEOUT)
        shards = own_shards(shapes, rank, ranks)
        for _ in range(rounds):
            sender.publish(0, shards, copy=False)

    for rank in range(1, ranks):
        threading.Thread(target=run, args=(rank,), daemon=True).start()
    pipe.recv()


def cpu_per_sync(*, buckets: int = 1, receivers: int = 1, ranks: int = 1, rounds: int = 40) -> np.ndarray:
    """Milliseconds of CPU time at the coordinator, the leader and all receivers, for a version of almost no bytes."""
    shapes: Shapes = {f"layer.{index}": (64, 32) for index in range(buckets)}
    with ExitStack() as stack:
        address, coordinator = stack.enter_context(process(coordinate)).recv()
        others = set(psutil.Process().children())
        ask(stack.enter_context(process(serve, address)), "receivers", (receivers, {"stream": True, "node": "other"}))
        (engines,) = set(psutil.Process().children()) - others
        if ranks > 1:
            stack.enter_context(process(follow, address, shapes, ranks, WARM_UP + rounds))
        sender = stack.enter_context(Sender(address, bucket_bytes=4096, world_size=ranks, timeout=TIMEOUT))
        shards, used = own_shards(shapes, 0, ranks), []
        for count in (WARM_UP, rounds):
            for _ in range(count):
                sender.publish(0, shards, copy=False)
            used.append(
                [sum(each.cpu_times()[:2]) for each in (psutil.Process(coordinator), psutil.Process(), engines)]
            )
    return np.subtract(used[1], used[0]) * 1e3 / rounds


def costs() -> None:
    one, many_buckets = cpu_per_sync(), cpu_per_sync(buckets=65)
    per_rank = (cpu_per_sync(ranks=17) - one) / 16
    rows = {
        "a sync": one,
        "a bucket": (many_buckets - one) / 64,
        "a receiver": (cpu_per_sync(receivers=33) - one) / 32,
        "a rank": per_rank,
        "a rank's part in a bucket, over gloo": ((cpu_per_sync(ranks=17, buckets=65) - many_buckets) / 16 - per_rank)
        / 64,
    }
    print(f"{'CPU milliseconds for':<40}{'coordinator':>12}{'leader':>12}{'receivers':>12}")
    for name, row in rows.items():
        print(f"  {name:<38}" + "".join(f"{max(value, 0):>12.3f}" for value in row))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--only", nargs="+", choices=KEYS, default=KEYS, metavar="KEY", help=", ".join(KEYS))
    parser.add_argument("--rounds", type=int, default=15, help="timed broadcasts of each kind")
    parser.add_argument("--steps", type=int, default=5, help="optimizer steps, each followed by a delta")
    parser.add_argument("--bucket-mib", type=int, default=BUCKET_BYTES >> 20, help="of the timed broadcasts")
    options = parser.parse_args()
    torch.set_num_threads(1)
    ratios = {}
    if set(options.only) != {"costs"}:
        with Coordinator(heartbeat_timeout=TIMEOUT) as coordinator, process(serve, coordinator.address) as engine:
            address, versions = coordinator.address, training(options.model)
            weights = next(versions)
            workloads = {
                "broadcast": partial(broadcast, address, engine, weights, options.rounds, options.bucket_mib << 20),
                "delta_bytes": partial(delta_bytes, address, engine, weights, versions, options.steps),
                "sender_memory": partial(sender_memory, address, engine, weights),
            }
            ratios = {key: round(run(), 3) for key, run in workloads.items() if key in options.only}
    if "costs" in options.only:
        costs()
    print(json.dumps({"ratios": ratios, "bit_exact": True}))


if __name__ == "__main__":
    main()
