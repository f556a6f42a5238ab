"""The swarm trainer's parts beside their peers: uv run benchmarks/swarm.py

The modules imported here say what each side does.
"""

import argparse
import json
from functools import partial

import torch

import swarm_buffers
import swarm_cartpole
import swarm_learners
import swarm_simulator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where both sides' networks run")
    parser.add_argument("--cuda-graphs", action="store_true", help="replay our updates as captured graphs")
    arguments = parser.parse_args()
    ours = {"device": arguments.device, "cuda_graphs": arguments.cuda_graphs}
    parts = (
        (swarm_simulator.measure, "robot steps/s", "VMAS (other physics)"),
        (partial(swarm_learners.measure, **ours), "updates/s", "Stable-Baselines3"),
        (swarm_buffers.measure, "batches/s", "cpprb"),
        (partial(swarm_cartpole.measure, **ours), "solutions/h", "Stable-Baselines3"),
    )
    torch.set_flush_denormal(True)  # As train-swarm does. It speeds up both sides.

    print(f"{'workload':<13}{'unit':<15}{'ours':>11}{'theirs':>11}{'ratio':>7}  peer")
    ratios = {}
    for measure, unit, peer in parts:
        for name, (our_rate, their_rate) in measure().items():
            ratios[name] = round(our_rate / their_rate, 2)
            print(
                f"{name:<13}{unit:<15}{our_rate:>11,.0f}{their_rate:>11,.0f}{ratios[name]:>7.2f}  {peer}", flush=True
            )
    print(json.dumps({"ratios": ratios}))


if __name__ == "__main__":
    main()
