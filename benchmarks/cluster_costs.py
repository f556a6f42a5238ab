"""What a step costs each process of a cluster run, and how many bytes it moves: uv run benchmarks/cluster_costs.py

docs/llm/reference/scaling.md extrapolates from these. Ray, TransferQueue, the roles and the controller are real, and
each trainer rank is a process. No model runs: the engine answers from a table, and the trainer only counts.
A step is 64 groups of 8 samples, each 512 prompt tokens and 1,024 to 3,072 sampled ones.

`bus_bytes` is a step's size on the bus over all the bytes that cross the loopback interface in that step, with 16
ranks. `bus_bytes_level` is that figure over the one with 2 ranks. Other traffic on the machine counts against both.
"""

import argparse
import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import psutil

from relax_app.sample_rows import write_samples
from relax_core import Generation, Group, JobConfig, Prompt, Request, RunState, Sample, SamplingParams, Share, Status
from relax_core.cluster.assembly import running_on
from relax_core.cluster.outcome import dumps
from relax_core.cluster.runtime import RayRuntime
from relax_core.cluster.session import ray_session
from relax_core.embedded.bus import MemoryBus
from relax_core.feed import Feed
from relax_core.lockstep import Lockstep
from relax_core.sample_parts import pack, pack_field
from relax_core.seams.runtime import Placement
from relax_rollout.engines.router import Membership, Router
from runkit import RunFolder

GROUPS, GROUP, PROMPT, RESPONSE, VOCABULARY = 64, 8, 512, 2048, 150_000
STEPS, SECONDS_APART = 3, 0.05
KEYS = ("bus_bytes", "costs")


class Config(JobConfig):
    @property
    def trainer_streams(self) -> bool:
        return True


class Prompts:
    def draw(self, number: int) -> Prompt:
        tokens = np.random.default_rng(number).integers(VOCABULARY, size=PROMPT).tolist()
        return Prompt(tokens=tokens, text=f"{number} ".ljust(4 * PROMPT, "p"))


class TableEngine:
    """A step's groups finish `seconds_apart`."""

    def __init__(self, seconds_apart: float = 0.0) -> None:
        rng = np.random.default_rng(0)
        self.seconds_apart = seconds_apart
        self.tokens, self.log_probs = rng.integers(VOCABULARY, size=2 * RESPONSE), -rng.random(2 * RESPONSE)

    async def generate(self, request: Request) -> Generation:
        if self.seconds_apart:
            await asyncio.sleep(self.seconds_apart * (int(request.id.split("/")[-2]) % GROUPS))
        length = RESPONSE // 2 + request.seed % RESPONSE
        return Generation(
            tokens=self.tokens[:length].tolist(),
            log_probs=self.log_probs[:length].tolist(),
            versions=[0] * length,
            text=request.id.ljust(4 * length, "r"),
            status=Status.COMPLETED,
        )

    async def close(self) -> None:
        pass


class Rewards:
    async def score(self, group: list) -> list[Sample]:
        samples = [await sample for sample in group]
        for sample in samples:
            sample.reward = sample.trajectory_id % 2
        return samples

    async def close(self) -> None:
        pass


class CountingRank:
    """A process's models. As the trainer it reports how many tokens its rank has read."""

    def __init__(self, worker) -> None:
        self.share, self.rank = Share(worker.rank.index, worker.rank.count), worker.rank.index

    def trainer(self) -> "CountingRank":
        return self

    def accumulate(self, samples: list[Sample], _loss) -> dict[str, float]:
        assert all(len(sample.tokens) == len(sample.advantages) > PROMPT for sample in samples)
        return {"loss": 0.0, "share_of_rank_0": sum(sample.response_length for sample in samples)}

    def apply(self, samples: list[Sample], loss, _scale: float) -> dict[str, float]:
        return self.accumulate(samples, loss) | {"grad_norm": 0.0, "lr": 0.0}

    def is_sharded(self, role: str) -> bool:
        return role == "actor"

    def sleep(self) -> None:
        pass

    check = sleep

    async def publish(self, *_) -> None:
        pass

    close = publish


def job_with(seconds_apart: float) -> SimpleNamespace:
    class NoEngines:
        def __init__(self, *_, **__) -> None:
            pass

        @staticmethod
        def router(*_) -> TableEngine:
            return TableEngine(seconds_apart)

        def scaling_api(self, *_):
            return nullcontext()

        async def stop(self, *_) -> None:
            pass

        start_on = announce = stop

    def open_task(_models) -> SimpleNamespace:
        parts = {"prompts": Prompts(), "rewards": Rewards(), "eval_sets": {}, "group_filter": None, "agent": None}
        return SimpleNamespace(**parts, connect=lambda _: None)

    return SimpleNamespace(
        steps=STEPS + 1,
        task=SimpleNamespace(factory=lambda _: open_task),
        backends=SimpleNamespace(on_cluster=lambda *_: nullcontext(CountingRank)),
        engine_pool=NoEngines,
    )


def config_with(ranks: int, groups: int = GROUPS) -> Config:
    return Config(
        resource={"actor": [ranks, 0], "rollout": [1, 0]},
        fully_async=True,
        max_staleness=STEPS + 1,
        rollout_replicas=2,
        bus_options={"num_data_storage_units": 2},
        rollout_batch_size=groups,
        n_samples_per_prompt=GROUP,
        rollout_max_response_len=2 * RESPONSE,
    )


def size_on_bus(groups: list[Group]) -> int:
    """`groups` are the driver's summaries, so their tokens and log-probs are counted at 4 bytes each."""
    tokens = sum(len(sample.loss_mask) for group in groups for sample in group.samples)
    advantages = sum(len(pack_field([sample.advantages for sample in group.samples])) for group in groups)
    return 8 * tokens + advantages + sum(len(data) for group in groups for data in pack(group, ["text"]).values())


async def run_steps(cluster, ranks: int, seconds_apart: float) -> SimpleNamespace:
    """A step's bytes, the bytes moved, and each process's CPU seconds beyond those that it spends when idle."""
    status: dict = {}
    with TemporaryDirectory() as folder:
        starting = running_on(cluster, job_with(seconds_apart), config_with(ranks), Path(folder), bool, status.update)
        async with starting as controller:
            state, *_ = await controller.step(RunState())  # In the first step every process connects.
            while not all(service["pids"] for service in status.get("services", {"": {"pids": []}}).values()):
                await asyncio.sleep(0.2)
            processes = {"driver": psutil.Process()} | {
                f"{name}-{index}": psutil.Process(pid)
                for name, service in status["services"].items()
                for index, pid in enumerate(service["pids"])
            }

            def counters() -> np.ndarray:
                moved = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
                return np.array([time.perf_counter(), moved, *(sum(p.cpu_times()[:2]) for p in processes.values())])

            before = counters()
            await asyncio.sleep(5)
            idle, before, size = counters() - before, counters(), 0
            steps = []
            for _ in range(STEPS):
                state, metrics, groups = await controller.step(state)
                assert metrics["train/samples_forwarded"] == GROUPS * GROUP
                assert 0.5 < ranks * metrics["train/share_of_rank_0"] < 1.5
                steps.append(groups)
            spent = counters() - before
    size, seconds = sum(map(size_on_bus, steps)), (spent - idle * spent[0] / idle[0])[2:] / STEPS
    return SimpleNamespace(
        size=size / STEPS, moved=spent[1] / STEPS, seconds=dict(zip(processes, seconds, strict=True)), groups=groups
    )


def print_costs(at_once: SimpleNamespace, apart: SimpleNamespace) -> None:
    names = {"driver": "the driver", "bus-0": "TransferQueue's controller", "advantages-0": "advantages"}
    names |= {"rollout-0": "the first rollout process, with half the groups", "rollout-1": "another, with half"}
    print(f"\n{'CPU milliseconds a sample, with 2 ranks':<52}{'all at once':>12}{'a group at a time':>19}")
    rows: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for process in at_once.seconds:
        name = names.get(process) or ("the storage units" if process.startswith("bus") else "the trainer's ranks")
        rows[name] += [1e3 * run.seconds[process] / (GROUPS * GROUP) for run in (at_once, apart)]
    for name, (first, second) in rows.items():
        print(f"{name:<52}{first:>12.3f}{second:>19.3f}")


@contextmanager
def timed(work: str, samples: int) -> Iterator[None]:
    began = time.process_time()
    yield
    print(f"{work:<52}{1e3 * (time.process_time() - began) / samples:>12.3f}", flush=True)


async def route(call, engines: int, work: str) -> None:
    router, sampling = Router(call), SamplingParams(max_new_tokens=RESPONSE)
    await router.route(Membership(serial=1, serving=tuple(map(str, range(engines)))))
    prompts = [Prompts().draw(number).tokens for number in range(GROUPS)]
    requests = [
        Request(id=str(n), tokens=prompts[n // GROUP], seed=n, sampling=sampling) for n in range(GROUPS * GROUP)
    ]
    await router.generate(requests[0])
    with timed(work, len(requests)):
        await asyncio.gather(*map(router.generate, requests))
    await router.close()


async def print_single_costs(summaries: list[Group]) -> None:
    groups = [
        Group(n, [replace(sample, group_id=n) for sample in summaries[n % GROUPS].samples], row=(n, {}))
        for n in range(2048)
    ]
    samples, unread, sizes = [sample for group in groups for sample in group.samples], [[], groups], []

    async def more() -> list[Group]:
        return unread.pop()

    async def fetch(*arguments) -> None:
        sizes.append(len(dumps(arguments)))

    config, arrivals = config_with(1, len(groups)), SimpleNamespace(more=more, summaries=True)
    with timed("the driver deals 16,384 samples to 512 ranks", len(samples)):
        await Feed(1, config, MemoryBus(), SimpleNamespace(fetch=fetch), Lockstep(), 512, arrivals).fetch_the_rest()
    print(f"That deal is {sizes[0] / 1e3:.0f} kB.")
    with TemporaryDirectory() as folder, timed("the driver writes them to samples/", len(samples)):
        write_samples(RunFolder(Path(folder)), 1, samples)
    runtime = RayRuntime(start_timeout=240)
    await runtime.start("0", TableEngine, Placement())
    await route(runtime.call, 1, "a rollout process calls an engine on Ray")
    await runtime.stop("0")


async def measure(cluster, keys: list[str]) -> dict[str, float]:
    run = partial(run_steps, cluster)
    print(f"{'ranks':<8}{'MB on the bus':>14}{'MB moved':>10}{'ratio':>8}")
    runs = {}
    for ranks in (2, 4, 8, 16) if "bus_bytes" in keys else (2,):
        found = runs[ranks] = await run(ranks, 0.0)
        print(
            f"{ranks:<8}{found.size / 1e6:>14.1f}{found.moved / 1e6:>10.1f}{found.size / found.moved:>8.2f}",
            flush=True,
        )
    if "costs" in keys:
        print_costs(runs[2], await run(2, SECONDS_APART))
        await print_single_costs(runs[2].groups)
    if "bus_bytes" not in keys:
        return {}
    few, many = (runs[ranks].size / runs[ranks].moved for ranks in (2, 16))
    return {"bus_bytes": round(many, 2), "bus_bytes_level": round(many / few, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=KEYS, default=KEYS, metavar="KEY", help=", ".join(KEYS))
    keys = parser.parse_args().only
    with ray_session(None, start_timeout=600) as cluster:
        print(json.dumps({"ratios": asyncio.run(measure(cluster, keys))}))


if __name__ == "__main__":
    main()
