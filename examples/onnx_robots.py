"""Drive the simulator with an exported policy, without torch.

python examples/onnx_robots.py FOLDER ['{"num_obstacles": 2, "num_robots": 6}'] [--episodes 100]
"""

import argparse
import json
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession

from swarm_sim import Transport, TransportConfig


class Robot:
    """What runs on one robot. Each step it speaks, and then acts on what it has heard."""

    def __init__(self, policy: InferenceSession, message: InferenceSession | None, described: dict) -> None:
        self.policy, self.message, self.described = policy, message, described
        self.state = np.zeros((1, *described["inputs"].get("state", [0])), np.float32)
        self.prediction = np.zeros(described.get("predicted", 0), np.float32)

    def speak(self, observation: np.ndarray) -> list[float]:
        if self.message is None:
            return []
        message = np.ravel(self.message.run(None, {"observation": observation[None]})[0])
        return [*message, *self.prediction] if self.described["with_predictions"] else [*message]

    def act(self, observation: np.ndarray, heard: np.ndarray, others: np.ndarray) -> np.ndarray:
        given = {"observation": observation[None], "heard": heard[None], "others": others[None]}
        given["state"] = self.state
        outputs = self.policy.run(None, {name: given[name] for name in self.described["inputs"]})
        results = dict(zip(self.described["outputs"], outputs, strict=True))
        self.state, self.prediction = results.get("next_state"), np.ravel(results.get("prediction", []))
        return results["action"][0]


def speakers_of(described: dict, robots: int) -> list[list[int]]:
    """The robots that each one hears, in the order of its inputs. Robots are numbered around the payload."""
    pooled, offsets = described.get("pooled", []), described.get("neighbor_offsets")
    if robots == described["robots"]:
        return described.get("speakers", [[]] * robots)
    fixed = {"others", *([] if offsets else ["heard"])}.intersection(described["inputs"]).difference(pooled)
    if fixed:
        raise ValueError(f"this policy does not pool what it hears, so it needs {described['robots']} robots")
    if "speakers" not in described:
        return [[]] * robots
    if described["speakers"][-1][0]:  # Each robot's own message comes first.
        return [[(robot + offset) % robots for offset in offsets or range(robots)] for robot in range(robots)]
    return [list(range(robots))] * robots


def drive(folder: Path, changes: dict, episodes: int) -> tuple[np.ndarray, np.ndarray]:
    """The success and the return of each held-out start. No message is lost or late."""
    described = json.loads((folder / "policy.json").read_text())
    policy = InferenceSession(folder / "policy.onnx")
    message = InferenceSession(folder / "message.onnx") if "speakers" in described else None
    config = TransportConfig(**{"num_robots": described["robots"]} | described["task"] | changes)
    speakers, pooled = speakers_of(described, config.num_robots), described.get("pooled", [])
    teams = [[Robot(policy, message, described) for _ in speakers] for _ in range(episodes)]

    continuous = "count" not in described["actions"]
    simulator = Transport(config, episodes, continuous=continuous)
    if not continuous and (count := described["actions"]["count"]) != simulator.action_count:
        raise ValueError(f"this export has {count} actions, and the scenario has {simulator.action_count}")
    # Rewards count masked readings, so raw ones come from a twin. An export without a sensor mask needs masked ones.
    unmasked = {"prox_filter_angle_deg": 0} if described.get("sensor_mask") else {}
    twin = Transport(config.model_copy(update=unmasked), episodes, continuous=continuous)
    actions = np.zeros((episodes, len(speakers), 2)) if continuous else np.zeros((episodes, len(speakers)), int)
    running, successes, returns = np.ones(episodes, bool), np.zeros(episodes, bool), np.zeros(episodes)
    sensed, tick = twin.reset(0, held_out=True), simulator.reset(0, held_out=True)
    while running.any():
        for world in np.flatnonzero(running):
            seen, alive, states = sensed.observation[world], tick.alive[world], tick.robot_states[world]
            said = np.float32([robot.speak(seen[i]) for i, robot in enumerate(teams[world])])
            # In a pooled input, a failed robot is NaN or left out. In any other, its message is zeros.
            said[~alive] = np.nan if "heard" in pooled else 0
            known = np.where(alive[:, None], states, np.nan) if "others" in pooled else states
            for i, robot in enumerate(teams[world]):
                actions[world, i] = robot.act(seen[i], said[speakers[i]].ravel(), np.roll(known, -i, axis=0)[1:])
        sensed, tick = twin.step(actions, active=running), simulator.step(actions, active=running)
        successes |= running & tick.terminated
        returns += running * (tick.reward * tick.alive).sum(axis=1) / tick.alive.sum(axis=1).clip(min=1)
        running &= ~(tick.terminated | tick.truncated)
    return successes, returns


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what --export-onnx wrote")
    parser.add_argument("changes", type=json.loads, nargs="?", default={}, help="to the scenario, as JSON")
    parser.add_argument("--episodes", type=int, default=100)
    successes, returns = drive(**vars(parser.parse_args()))
    print(json.dumps({"success_rate": successes.mean(), "return": returns.mean()}))
