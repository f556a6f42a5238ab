"""The swarm trainer's parts beside their peers: uv run benchmarks/swarm.py

The modules imported here say what each side does.
"""

import json

import swarm_buffers
import swarm_learners
import swarm_simulator

PARTS = (
    (swarm_simulator, "robot steps", "VMAS (other physics)"),
    (swarm_learners, "updates", "Stable-Baselines3"),
    (swarm_buffers, "batches", "cpprb"),
)


def main() -> None:
    print(f"{'workload':<13}{'a second':<13}{'ours':>11}{'theirs':>11}{'ratio':>7}  peer")
    ratios = {}
    for part, unit, peer in PARTS:
        for name, (ours, theirs) in part.measure().items():
            ratios[name] = round(ours / theirs, 2)
            print(f"{name:<13}{unit:<13}{ours:>11,.0f}{theirs:>11,.0f}{ratios[name]:>7.2f}  {peer}", flush=True)
    print(json.dumps({"ratios": ratios}))


if __name__ == "__main__":
    main()
