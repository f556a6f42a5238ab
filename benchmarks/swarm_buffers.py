"""Replay sampling beside cpprb: batches of 256 from 100,000 rows of 31-float observations."""

import statistics
import time
from collections.abc import Callable

import cpprb
import numpy as np

from gsp_buffers import ReplayBuffer

ROWS, OBSERVATION_SIZE, BATCH = 100_000, 31, 256
ALPHA, BETA = 0.6, 0.4
ROUNDS, CALLS = 9, 500


def measure() -> dict[str, tuple[float, float]]:
    """Batches a second, ours and cpprb's. A prioritized batch is a draw and then a priority update."""
    rng = np.random.default_rng(0)
    steps = {
        "obs": rng.random((ROWS, OBSERVATION_SIZE), np.float32),
        "act": rng.integers(9, size=ROWS),
        "rew": rng.random(ROWS, np.float32),
        "next_obs": rng.random((ROWS, OBSERVATION_SIZE), np.float32),
        "done": rng.random(ROWS) < 0.01,
    }
    fields = {
        "obs": {"shape": OBSERVATION_SIZE},
        "act": {"dtype": np.int64},
        "rew": {},
        "next_obs": {"shape": OBSERVATION_SIZE},
        "done": {},
    }
    ours = ReplayBuffer(ROWS, OBSERVATION_SIZE, seed=0)
    ours_ranked = ReplayBuffer(ROWS, OBSERVATION_SIZE, priority_exponent=ALPHA, seed=0)
    for buffer in (ours, ours_ranked):
        buffer.add(*steps.values(), truncated=np.zeros(ROWS, bool))
    # cpprb at its fastest: no compressed observations to unpack, and no check for overwritten rows.
    theirs = cpprb.ReplayBuffer(ROWS, fields)
    theirs_ranked = cpprb.PrioritizedReplayBuffer(ROWS, fields, alpha=ALPHA, check_for_update=False)
    for buffer in (theirs, theirs_ranked):
        buffer.add(**steps)
    errors = rng.random(BATCH, np.float32)

    def our_prioritized() -> None:
        ours_ranked.update_priorities(ours_ranked.sample(BATCH, importance_exponent=BETA).index, errors)

    def their_prioritized() -> None:
        theirs_ranked.update_priorities(theirs_ranked.sample(BATCH, BETA)["indexes"], errors)

    return {
        "buffer": alternate(lambda: ours.sample(BATCH), lambda: theirs.sample(BATCH)),
        "prioritized": alternate(our_prioritized, their_prioritized),
    }


def alternate(ours: Callable[[], object], theirs: Callable[[], object]) -> tuple[float, float]:
    _warm_up, *rounds = [(rate(ours), rate(theirs)) for _ in range(ROUNDS + 1)]
    our_rates, their_rates = zip(*rounds, strict=True)
    return statistics.median(our_rates), statistics.median(their_rates)


def rate(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    for _ in range(CALLS):
        work()
    return CALLS / (time.perf_counter() - start)
