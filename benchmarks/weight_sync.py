"""Weight sync beside one raw gloo broadcast of the same bytes, between two processes over loopback.

Ours starts from the model's separate tensors and ends when the receiver has verified them and answered. The peer
sends one buffer, already flat and reused. Neither copies into a model. Deltas follow real AdamW steps.
"""

import argparse
import json
import multiprocessing
import statistics
import time
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from xxhash import xxh3_128

from relax_dcs import BUCKET_BYTES, Address, Coordinator, Receiver, Sender, join_process_group

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6
TIMEOUT = 600.0
WARM_UP = 2  # Each of the sender's two snapshots is allocated once.

Weights = dict[str, Tensor]


def fingerprint(named_tensors: Iterable[tuple[str, Tensor]]) -> str:
    digest = xxh3_128()
    for name, tensor in named_tensors:
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def raw_buffer(size: int) -> Tensor:
    """From numpy, so that the peer has huge pages as we do."""
    return torch.from_numpy(np.empty(size, np.uint8))


def serve(address: Address, pipe: Connection) -> None:
    """The receiving process. It answers with a fingerprint of each version above 0, which the timed ones are not."""
    torch.set_num_threads(1)

    def apply(version: int, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        if version:
            pipe.send(fingerprint(named_tensors))

    with Receiver(address, "engine", apply, timeout=TIMEOUT):
        join_process_group(address, "raw", 1, 2, timeout=TIMEOUT)
        flat = raw_buffer(pipe.recv())
        while pipe.recv():
            work = dist.broadcast(flat, 0, async_op=True)
            pipe.send("ready")
            work.wait()
            pipe.send("received")
    dist.destroy_process_group()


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


def time_broadcasts(
    address: Address, pipe: Connection, weights: Weights, rounds: int, bucket_bytes: int
) -> tuple[float, float]:
    """Median seconds, ours and raw."""
    flat = torch.cat([tensor.flatten() for tensor in weights.values()]).view(torch.uint8)
    flat = raw_buffer(len(flat)).copy_(flat)
    pipe.send(len(flat))
    ours, raw = [], []
    with Sender(address, bucket_bytes=bucket_bytes, timeout=TIMEOUT) as sender:
        for _ in range(WARM_UP + rounds):
            began = time.perf_counter()
            sender.publish(0, weights.items())
            ours.append(time.perf_counter() - began)
            pipe.send(True)
            pipe.recv()
            began = time.perf_counter()
            dist.broadcast(flat, 0)
            pipe.recv()
            raw.append(time.perf_counter() - began)
    return statistics.median(ours[WARM_UP:]), statistics.median(raw[WARM_UP:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=15, help="timed broadcasts of each kind")
    parser.add_argument("--steps", type=int, default=5, help="optimizer steps, each followed by a delta")
    parser.add_argument("--bucket-mib", type=int, default=BUCKET_BYTES >> 20, help="of the timed broadcasts")
    options = parser.parse_args()
    torch.set_num_threads(1)
    pipe, far_end = multiprocessing.Pipe()
    with Coordinator(heartbeat_timeout=TIMEOUT) as coordinator:
        address = coordinator.address
        engine = multiprocessing.get_context("spawn").Process(target=serve, args=(address, far_end), daemon=True)
        engine.start()
        far_end.close()
        versions = training(options.model)
        weights = next(versions)
        join_process_group(address, "raw", 0, 2, timeout=TIMEOUT)
        ours, raw = time_broadcasts(address, pipe, weights, options.rounds, options.bucket_mib << 20)
        deltas = []
        with Sender(address, delta=True, timeout=TIMEOUT) as sender:
            full = sender.publish(0, weights.items()).full_bytes
            for step, weights in zip(range(1, options.steps + 1), versions, strict=False):
                deltas.append(sender.publish(step, weights.items()))
                if pipe.recv() != fingerprint(weights.items()):
                    raise SystemExit(f"The receiver's weights differ from the sender's after step {step}.")
        pipe.send(False)
        engine.join(TIMEOUT)
        dist.destroy_process_group()

    print(f"{'':<24}{'MB':>8}{'ms':>8}")
    print(f"{'raw gloo broadcast':<24}{full / 1e6:>8.1f}{raw * 1e3:>8.0f}")
    print(f"{'relax-dcs, full':<24}{full / 1e6:>8.1f}{ours * 1e3:>8.0f}")
    for step, report in enumerate(deltas, 1):
        print(f"{f'relax-dcs, delta {step}':<24}{report.bytes_sent / 1e6:>8.1f}{report.seconds * 1e3:>8.0f}")
    ratios = {"broadcast": raw / ours, "delta_bytes": full / statistics.mean(report.bytes_sent for report in deltas)}
    print(json.dumps({"ratios": {name: round(ratio, 3) for name, ratio in ratios.items()}, "bit_exact": True}))


if __name__ == "__main__":
    main()
