"""Compile a policy's C export and drive the simulator with it, from raw readings and without torch.

python examples/c_robots.py FOLDER ['{"num_obstacles": 2, "num_robots": 3}'] [--episodes 100]
"""

import argparse
import ctypes
import json
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from swarm_sim import Transport, TransportConfig

COMPILER = ["gcc", "-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"]


class Policy:
    """The compiled export. `sizes` has the header's macros, and `task` the settings that it was exported with."""

    def __init__(self, folder: Path, name: str = "policy", optimisation: str = "-O2") -> None:
        self.name, self.header = name, (folder / f"{name}.h").read_text()
        macros = re.findall(rf"^#define {name.upper()}_(\w+) (\d+)", self.header, re.MULTILINE)
        self.sizes = {key: int(size) for key, size in macros}
        self.task = json.loads("".join(re.findall(r"/\* The task: (.*) \*/", self.header)) or "{}")
        self.action_type = np.int32 if re.search(r"^ .*int32_t action\[", self.header, re.MULTILINE) else np.float32
        source = f'#include "{name}.c"\nconst int state_bytes = sizeof({name}_state);\n'
        with tempfile.TemporaryDirectory() as build:
            options = [optimisation, "-shared", "-fPIC", "-iquote", folder.resolve(), "-o", "policy.so"]
            subprocess.run([*COMPILER, *options, "-xc", "-"], input=source, text=True, cwd=build, check=True)
            self._library = ctypes.CDLL(f"{build}/policy.so")
        self.state_bytes = ctypes.c_int.in_dll(self._library, "state_bytes").value

    def has(self, function: str) -> bool:
        return hasattr(self._library, f"{self.name}_{function}")

    def call(self, function: str, *arguments: np.ndarray | int | None) -> bool:
        compiled = getattr(self._library, f"{self.name}_{function}")
        compiled.restype = ctypes.c_bool
        return compiled(*(each.ctypes if isinstance(each, np.ndarray) else each for each in arguments))

    def require(self, function: str, *arguments: np.ndarray | int | None) -> None:
        if not self.call(function, *arguments):
            raise ValueError(f"{self.name}_{function} returned false, as a number was not finite")


class Team:
    """The calls that each robot's firmware makes. No message is lost or late."""

    def __init__(self, policy: Policy, robots: int) -> None:
        self.policy, self.states = policy, list(np.empty((robots, policy.state_bytes), np.uint8))
        if not all(policy.call("reset", state, robot, robots) for robot, state in enumerate(self.states)):
            raise ValueError(f"this export is not for {robots} robots. Export it with --num-robots {robots}")

    def act(self, observations: np.ndarray, alive: np.ndarray, motions: np.ndarray) -> np.ndarray:
        policy, states = self.policy, self.states
        message = np.zeros(policy.sizes["MESSAGE_SIZE"], np.float32)
        for sender, own in enumerate(states):
            if policy.has("speak"):
                policy.require("speak", own, observations[sender], message)
                for state in states:
                    policy.require("hear", state, sender, message if alive[sender] else None)
            for state in states if policy.has("locate") else ():
                policy.require("locate", state, sender, motions[sender])
                if not alive[sender]:
                    policy.require("locate", state, sender, None)
        actions = np.zeros((len(states), policy.sizes["ACTION_SIZE"]), policy.action_type)
        for state, observation, action in zip(states, observations, actions, strict=True):
            policy.require("act", state, observation, action)
        return actions[:, 0] if policy.sizes["ACTION_COUNT"] else actions


def drive(policy: Policy, changes: dict, episodes: int) -> tuple[np.ndarray, np.ndarray]:
    """The success and the return of each held-out start."""
    config, continuous = TransportConfig(**policy.task | changes), not policy.sizes["ACTION_COUNT"]
    simulator = Transport(config, episodes, continuous=continuous)
    # C cannot tell how long an array is, and would read past its end.
    if (readings := policy.sizes["OBSERVATION_SIZE"]) != simulator.observation_size:
        raise ValueError(f"this export takes {readings} readings, and the scenario gives {simulator.observation_size}")
    if (count := policy.sizes["ACTION_COUNT"]) not in (0, simulator.action_count):
        raise ValueError(f"this export has {count} actions, and the scenario has {simulator.action_count}")
    teams = [Team(policy, config.num_robots) for _ in range(episodes)]
    # Rewards count masked readings, so raw ones come from a twin.
    twin = Transport(config.model_copy(update={"prox_filter_angle_deg": 0}), episodes, continuous=continuous)
    actions = np.zeros((episodes, config.num_robots, *[2] * continuous), policy.action_type)
    running, successes, returns = np.ones(episodes, bool), np.zeros(episodes, bool), np.zeros(episodes)
    sensed, tick = twin.reset(0, held_out=True), simulator.reset(0, held_out=True)
    while running.any():
        for world in np.flatnonzero(running):
            actions[world] = teams[world].act(sensed.observation[world], tick.alive[world], tick.robot_states[world])
        sensed, tick = twin.step(actions, active=running), simulator.step(actions, active=running)
        successes |= running & tick.terminated
        returns += running * (tick.reward * tick.alive).sum(axis=1) / tick.alive.sum(axis=1).clip(min=1)
        running &= ~(tick.terminated | tick.truncated)
    return successes, returns


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what --export-c wrote")
    parser.add_argument("changes", type=json.loads, nargs="?", default={}, help="to the scenario, as JSON")
    parser.add_argument("--episodes", type=int, default=100)
    given = parser.parse_args()
    successes, returns = drive(Policy(given.folder), given.changes, given.episodes)
    print(json.dumps({"success_rate": successes.mean(), "return": returns.mean()}))
