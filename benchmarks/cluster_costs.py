"""What one sample costs each single process of a cluster run: uv run benchmarks/cluster_costs.py

docs/llm/reference/scaling.md extrapolates from these. Ray and TransferQueue are real, on this machine, and no model
runs: the
engine answers at once. A step is 64 groups of 8 samples, each 512 prompt tokens and 2,048 sampled ones. The ratio is
the bus's speed for that step over its speed for a quarter of it: 1 is linear.
"""

import asyncio
import json
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np

from relax_app.sample_rows import write_samples
from relax_backends.trainer.packing import pack_for_ranks
from relax_core import AlgorithmConfig, Generation, Group, JobConfig, Prompt, Request, Sample, SamplingParams, Status
from relax_core.algorithms.objective import StepLoss
from relax_core.cluster.bus import transfer_queue_bus
from relax_core.cluster.runtime import RayRuntime
from relax_core.cluster.session import ray_session
from relax_core.roles.advantages import Advantages
from relax_core.seams.bus import read_step
from relax_core.seams.runtime import Placement
from relax_rollout.engines.router import Membership, Router
from runkit import RunFolder

GROUPS, GROUP, PROMPT, RESPONSE, VOCABULARY = 64, 8, 512, 2048, 150_000


class Instant:
    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        self.answer = Generation(
            tokens=rng.integers(VOCABULARY, size=RESPONSE).tolist(),
            log_probs=(-rng.random(RESPONSE)).tolist(),
            versions=[1] * RESPONSE,
            text="word" * RESPONSE,
            status=Status.COMPLETED,
        )

    async def generate(self, *_) -> Generation:
        return self.answer


def groups_of(count: int) -> list[Group]:
    rng, groups = np.random.default_rng(0), []
    for group_id in range(count):
        prompt = Prompt(tokens=rng.integers(VOCABULARY, size=PROMPT).tolist(), text="word" * PROMPT)
        samples = [Sample.from_prompt(prompt, group_id=group_id, trajectory_id=index) for index in range(GROUP)]
        for index, sample in enumerate(samples):
            sample.append_sampled(rng.integers(VOCABULARY, size=RESPONSE), -rng.random(RESPONSE), [1] * RESPONSE)
            sample.reward, sample.response = index % 2, f"{group_id} {index}".ljust(4 * RESPONSE)
        groups.append(Group(group_id, samples))
    return groups


@contextmanager
def timed(work: str, samples: int) -> Iterator[None]:
    began, computing = time.perf_counter(), time.process_time()
    yield
    wall, own = time.perf_counter() - began, time.process_time() - computing
    print(f"{work:<52}{1e3 * wall / samples:>8.3f}{1e3 * own / samples:>17.3f}", flush=True)


async def through_the_bus(bus, step: int, groups: list[Group]) -> tuple[float, list[Sample]]:
    count, began = len(groups) * GROUP, time.perf_counter()
    with timed(f"{count} samples: rollout puts them", count):
        for group in groups:
            await bus.put(step, group)
        await bus.seal(step)
    with timed(f"{count} samples: advantages are read and written", count):
        await Advantages(SimpleNamespace(config=JobConfig(rollout_max_response_len=RESPONSE), bus=bus)).process(step)
    with timed(f"{count} samples: one reader reads them all", count):
        read = await read_step(bus, step, "actor", ["advantages"])
    await bus.clear(step)
    return count / (time.perf_counter() - began), [sample for group in read for sample in group.samples]


async def route(call, engines: int, samples: list[Sample], work: str) -> None:
    router, sampling = Router(call), SamplingParams(max_new_tokens=RESPONSE)
    await router.route(Membership(serial=1, serving=tuple(map(str, range(engines)))))
    requests = [
        Request(id=str(index), tokens=sample.tokens[:PROMPT].tolist(), seed=index, sampling=sampling)
        for index, sample in enumerate(samples)
    ]
    await router.generate(requests[0])
    with timed(work, len(requests)):
        await asyncio.gather(*map(router.generate, requests))
    await router.close()


async def measure(bus) -> float:
    print(f"{'milliseconds a sample':<52}{'elapsed':>8}{'in this process':>17}")
    await bus.put(0, groups_of(1)[0])  # The first call sets the storage up.
    quarter, _ = await through_the_bus(bus, 1, groups_of(GROUPS // 4))
    whole, samples = await through_the_bus(bus, 2, groups_of(GROUPS))
    with timed("a trainer rank builds the loss and deals the step", len(samples)):
        pack_for_ranks(StepLoss(samples, AlgorithmConfig(), 1.0).forwarded, 8, 8192)
    with TemporaryDirectory() as folder, timed("the driver writes samples/STEP.jsonl", len(samples)):
        write_samples(RunFolder(Path(folder)), 1, samples)

    runtime, local = RayRuntime(start_timeout=240), Instant()
    await runtime.start("0", Instant, Placement())
    await route(runtime.call, 1, samples, "the router calls an engine on Ray")
    await runtime.stop("0")
    for engines in (8, 64, 512):
        await route(local.generate, engines, samples, f"the router chooses among {engines} engines")
    print(f"A sample is {len(pickle.dumps(samples)) / len(samples):,.0f} bytes on the bus, with its advantages.")
    return whole / quarter


def main() -> None:
    with ray_session(None, start_timeout=240), transfer_queue_bus() as bus:
        print(json.dumps({"ratios": {"bus": round(asyncio.run(measure(bus)), 2)}}))


if __name__ == "__main__":
    main()
