"""The swarm trainer beside its peers: uv run benchmarks/swarm.py

The modules imported here say what each side does.
"""

import argparse
import json
from functools import partial

import torch

import swarm_buffers
import swarm_cartpole
import swarm_learners
import swarm_mappo
import swarm_simulator
import swarm_transport

SB3 = "Stable-Baselines3"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="of the networks, beside " + SB3)
    parser.add_argument("--cuda-graphs", action="store_true", help="replay our updates as captured graphs")
    parts = {
        "simulator": (swarm_simulator.measure, "robot steps/s", "VMAS (other physics)"),
        "dqn": (swarm_learners.measure_dqn, "updates/s", SB3),
        "td3": (swarm_learners.measure_td3, "updates/s", SB3),
        "ppo": (swarm_learners.measure_ppo, "frames/s", SB3),
        "buffers": (swarm_buffers.measure, "batches/s", "cpprb"),
        "cartpole": (swarm_cartpole.measure, "solutions/h", SB3),
        "transport": (swarm_transport.measure, "solutions/h", "the DDQN recipe of 0.1.0"),
        "mappo": (swarm_mappo.measure, "solutions/h", "BenchMARL"),
    }
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)  # As train-swarm does. It speeds up both sides.

    print(f"{'workload':<13}{'unit':<15}{'ours':>11}{'theirs':>11}{'ratio':>7}  peer")
    ratios = {}
    for measure, unit, peer in (parts[key] for key in arguments.only):
        if peer == SB3:
            measure = partial(measure, device=arguments.device, cuda_graphs=arguments.cuda_graphs)
        for name, (our_rate, their_rate) in measure().items():
            ratios[name] = round(our_rate / their_rate, 2)
            print(
                f"{name:<13}{unit:<15}{our_rate:>11,.0f}{their_rate:>11,.0f}{ratios[name]:>7.2f}  {peer}", flush=True
            )
    print(json.dumps({"ratios": ratios}))


if __name__ == "__main__":
    main()
