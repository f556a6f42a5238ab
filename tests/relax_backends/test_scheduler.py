import random

import pytest

from relax_backends.engine.scheduler import Job, Scheduler
from relax_core import Request, SamplingParams


def add(scheduler, tokens, new=20):
    job = Job(Request(id="", tokens=tokens, sampling=SamplingParams(max_new_tokens=new)), [*tokens], len(tokens) + new)
    scheduler.add(job)
    return job


def test_scheduler_admits_in_order_within_the_prefill_budget():
    scheduler = Scheduler(cache_tokens=1000, max_running=4, max_prefill_tokens=10, chunked=False)
    long, twin, other, short, last = (add(scheduler, p) for p in ([1] * 15, [1] * 15, [2] * 6, [3], [4]))
    assert scheduler.schedule().prefill == [long, twin]
    long.tokens.append(5)
    twin.tokens.append(6)
    batch = scheduler.schedule()
    assert (batch.decode, batch.prefill) == ([long, twin], [other, short])
    scheduler.remove(twin)
    assert scheduler.schedule().prefill == [last]


def test_scheduler_spreads_a_long_prompt_over_steps():
    scheduler = Scheduler(cache_tokens=1000, max_running=4, max_prefill_tokens=10)
    short, long, twin, last = (add(scheduler, p) for p in ([3] * 4, [1] * 23, [1] * 23, [4] * 9))
    steps = []
    for _ in range(4):
        batch = scheduler.schedule()
        steps.append((batch.jobs, [(job, job.cached, len(job.slots)) for job in batch.prefill]))
        for job in batch.jobs:
            job.tokens.append(5)
    assert steps == [
        ([short], [(short, 0, 4), (long, 0, 6)]),
        ([short], [(long, 6, 16)]),
        ([short, long, twin], [(long, 16, 23), (twin, 23, 23), (last, 0, 3)]),
        ([short, long, twin, last], [(last, 3, 9)]),
    ]


def test_scheduler_preempts_the_newest_and_readmits_it_first():
    scheduler = Scheduler(cache_tokens=21, max_running=2, max_prefill_tokens=100)
    old, young, _ = (add(scheduler, [token]) for token in (1, 2, 3))
    while len((batch := scheduler.schedule()).jobs) == 2:
        for job in batch.jobs:
            job.tokens.append(0)
    assert batch.jobs == [old]
    scheduler.remove(old)
    assert scheduler.schedule().prefill[0] is young


@pytest.mark.parametrize("seed", range(20))
def test_scheduler_slots_always_hold_the_jobs_own_prefixes(seed):
    rng, capacity = random.Random(seed), 40
    scheduler, memory = Scheduler(capacity, max_running=5, max_prefill_tokens=12), {}
    jobs = [add(scheduler, rng.choices([0, 1], k=rng.randint(1, 6)), rng.randint(1, 30)) for _ in range(15)]
    for _ in range(15 * 40):
        if not jobs:
            break
        batch = scheduler.schedule()
        assert 0 < len(batch.decode + batch.prefill) <= 5
        assert sum(len(job.slots) - job.cached for job in batch.prefill) <= 12
        for job in batch.decode + batch.prefill:
            memory |= {job.slots[at]: job.tokens[: at + 1] for at in range(job.cached, len(job.slots))}
        for job in batch.jobs:
            assert [memory[slot] for slot in job.slots] == [job.tokens[: at + 1] for at in range(len(job.tokens))]
            job.tokens.append(rng.randint(0, 1))
        for job in [job for job in jobs if len(job.tokens) == job.max_length or rng.random() < 0.005]:
            scheduler.remove(job)
            jobs.remove(job)
        if rng.random() < 0.05:
            scheduler.preempt_all()
    assert not scheduler.busy
    assert scheduler.cache.free == capacity > max(memory)
