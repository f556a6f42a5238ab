"""Q-learning from prioritised replay, in numpy alone. Eight walkers learn to reach the right end of a corridor."""

import numpy as np

from gsp_buffers import ReplayBuffer

CELLS, WALKERS, TIME_LIMIT = 10, 8, 50
ONE_HOT = np.eye(CELLS)  # A walker observes its cell.

rng = np.random.default_rng(0)
buffer = ReplayBuffer(10_000, CELLS, gamma=0.9, n_step=3, streams=WALKERS, priority_exponent=0.6, seed=0)
weights = np.zeros((CELLS, 2))  # A linear Q function, for a step left and a step right.
cells, ages = np.zeros(WALKERS, int), np.zeros(WALKERS, int)

for step in range(2000):
    explores = rng.random(WALKERS) < max(1 - step / 1000, 0.05)
    actions = np.where(explores, rng.integers(2, size=WALKERS), (ONE_HOT[cells] @ weights).argmax(axis=1))
    next_cells, ages = np.maximum(cells + 2 * actions - 1, 0), ages + 1
    arrived, late = next_cells == CELLS - 1, ages == TIME_LIMIT
    buffer.add(ONE_HOT[cells], actions, 1.0 * arrived, ONE_HOT[next_cells], terminated=arrived, truncated=late)
    cells, ages = np.where(arrived | late, 0, next_cells), np.where(arrived | late, 0, ages)

    if len(buffer) >= 64:
        batch = buffer.sample(64, importance_exponent=0.5)
        taken = np.eye(2)[batch.action]
        target = batch.reward + batch.discount * (batch.next_observation @ weights).max(axis=1)
        errors = target - (batch.observation @ weights * taken).sum(axis=1)
        weights += 0.02 * batch.observation.T @ (taken * (batch.weight * errors)[:, None])
        buffer.update_priorities(batch.index, errors)

print("The move in each cell:", "".join("<>"[move] for move in weights[:-1].argmax(axis=1)))
print(f"The value of the last step: {weights[-2, 1]:.2f}, where the truth is 1")
