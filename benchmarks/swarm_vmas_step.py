"""Milliseconds of CPU time for a step of BenchMARL's VMAS tasks through our adapter, by the number of worlds."""

import time

import numpy as np

from gsp_agents import VmasEnvironment, cpu_threads

TASKS = {"navigation": {"n_agents": 3, "shared_rew": False}, "balance": {"n_agents": 4}, "transport": {}}
WORLDS = (16, 64, 256, 1024, 4096)
STEPS = 100


def milliseconds(task: str, worlds: int) -> float:
    environment = VmasEnvironment(task, worlds, continuous=True, arguments=TASKS[task])
    actions = np.random.default_rng(0).uniform(-1, 1, (STEPS, worlds, environment.spec.robots, 2))
    ids = environment.receive().world_ids
    # Worlds set out at different steps, so that their resets are spread out as they are in training.
    for step, each in enumerate(actions):
        moving = ids[ids * STEPS // worlds <= step]
        environment.send(moving, each[moving])
        environment.receive()
    start = time.process_time()
    for each in actions:
        environment.send(ids, each)
        environment.receive()
    return 1000 * (time.process_time() - start) / STEPS


if __name__ == "__main__":
    with cpu_threads(1):
        print("| Worlds |", " | ".join(f"{worlds:,}" for worlds in WORLDS), "|")
        for task in TASKS:
            print(f"| `{task}` |", " | ".join(f"{milliseconds(task, worlds):.1f}" for worlds in WORLDS), "|")
