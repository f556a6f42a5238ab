"""How far a script gets on a recipe's task: the built-in baseline, and the best gains that a random search finds.

python benchmarks/swarm_scripts.py recipes/trap.yaml [RECIPE ...]
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from runkit import Layer
from swarm_app.layering import compose
from swarm_sim import Script, Transport, TransportConfig

SEARCH_SEED, SEARCH_STARTS, FINALISTS = 7, 24, 10
REPORTED_SEED, REPORTED_STARTS = 0, 400


def success_rate(script: Script, config: TransportConfig, seed: int, starts: int) -> float:
    simulator = Transport(config, starts)
    tick, playing, successes = simulator.reset(seed, held_out=True), np.ones(starts, bool), 0
    while playing.any():
        tick = simulator.step(script.act(tick.observation, config), active=playing)
        successes += int(tick.terminated.sum())
        playing &= ~(tick.terminated | tick.truncated)
    return successes / starts


def choices(config: TransportConfig) -> dict[str, list[float]]:
    """The values to draw each gain from, for the behaviours that the task can use."""
    gains: dict[str, list[float]] = {"veer": [0, 0, 0, 0, 15, 30, 45, 60, 85, -15, -30, -45, -60]}
    if config.walls:
        gains |= {"avoid": [0, 0.3, 0.6, 1, 2], "slide": [0, 0, 0.5, 1, 2, 4, -0.5, -1, -2, -4]}
    if config.rigid_body:
        gains["align"] = [0, 0.5, 1, 2, 4]
    if config.force_sensor:
        gains |= {"follow": [0, 0.1, 0.3, 0.6, 1, 2], "trust": [0.1, 0.3, 1, 2, 5]}
    if config.informed_robots:
        gains["cruise"] = [0, 0, 0.3, 1]
    return gains


def best_script(config: TransportConfig, trials: int) -> Script:
    rng, usual = np.random.default_rng(0), Script.of(config)
    drawn = [{name: float(rng.choice(values)) for name, values in choices(config).items()} for _ in range(trials)]
    scripts = list(dict.fromkeys(replace(usual, **gains) for gains in drawn))
    scripts.sort(key=lambda script: -success_rate(script, config, SEARCH_SEED, SEARCH_STARTS))
    return max([usual, *scripts[:FINALISTS]], key=lambda script: success_rate(script, config, SEARCH_SEED + 1, 200))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="+", type=Path)
    parser.add_argument("--trials", type=int, default=200)
    arguments = parser.parse_args()
    for recipe in arguments.recipes:
        settings = compose(recipe, Layer({}, "nothing"))
        config = TransportConfig(**{key: getattr(settings, key) for key in TransportConfig.model_fields})
        scripts = {"drive": Script(), "baseline": Script.of(config), "tuned": best_script(config, arguments.trials)}
        for name, script in scripts.items():
            rate = success_rate(script, config, REPORTED_SEED, REPORTED_STARTS)
            print(f"{recipe.stem:16}{name:10}{rate:.2f}  {script}", flush=True)


if __name__ == "__main__":
    main()
