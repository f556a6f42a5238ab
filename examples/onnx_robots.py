"""Drive the simulator with an exported policy, without torch: python examples/onnx_robots.py FOLDER"""

import json
import sys
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession

from swarm_sim import Transport, TransportConfig


class Robot:
    """What runs on one robot. Each step it speaks, and then acts on what it has heard."""

    def __init__(self, policy: InferenceSession, message: InferenceSession | None, described: dict) -> None:
        self.policy, self.message, self.described = policy, message, described
        self.state = np.zeros((1, *described["inputs"].get("state", [0])), np.float32)
        self.prediction = 0.0

    def speak(self, observation: np.ndarray) -> list[float]:
        if self.message is None:
            return []
        message = self.message.run(None, {"observation": observation[None]})[0][0]
        return [message, self.prediction] if self.described["with_predictions"] else [message]

    def act(self, observation: np.ndarray, heard: list[float]) -> np.ndarray:
        given = {"observation": observation[None], "heard": np.float32([heard]), "state": self.state}
        outputs = self.policy.run(None, {name: given[name] for name in self.described["inputs"]})
        results = dict(zip(self.described["outputs"], outputs, strict=True))
        self.state, self.prediction = results.get("next_state"), results.get("prediction", [0.0])[0]
        return results["action"][0]


def drive(folder: Path, config: TransportConfig, episodes: int = 100) -> tuple[np.ndarray, np.ndarray]:
    """The success and the return of each held-out start."""
    described = json.loads((folder / "policy.json").read_text())
    policy = InferenceSession(folder / "policy.onnx")
    message = InferenceSession(folder / "message.onnx") if "speakers" in described else None
    speakers = described.get("speakers", [[]] * config.num_robots)
    teams = [[Robot(policy, message, described) for _ in speakers] for _ in range(episodes)]

    continuous = policy.get_outputs()[0].type == "tensor(float)"
    simulator = Transport(config, episodes, continuous=continuous)
    actions = np.zeros((episodes, len(speakers), 2)) if continuous else np.zeros((episodes, len(speakers)), int)
    running, successes, returns = np.ones(episodes, bool), np.zeros(episodes, bool), np.zeros(episodes)
    tick = simulator.reset(0, held_out=True)
    while running.any():
        for world in np.flatnonzero(running):
            seen = tick.observation[world]
            said = [np.multiply(robot.speak(seen[i]), tick.alive[world, i]) for i, robot in enumerate(teams[world])]
            for i, robot in enumerate(teams[world]):
                actions[world, i] = robot.act(seen[i], [number for j in speakers[i] for number in said[j]])
        tick = simulator.step(actions, active=running)
        successes |= running & tick.terminated
        returns += running * tick.reward.mean(axis=1)
        running &= ~(tick.terminated | tick.truncated)
    return successes, returns


if __name__ == "__main__":
    # The quickstart's scenario, unless a second argument gives another as JSON.
    scenario = TransportConfig(**{"action_repeat": 20} | json.loads("".join(sys.argv[2:]) or "{}"))
    successes, returns = drive(Path(sys.argv[1]), scenario)
    print(json.dumps({"success_rate": successes.mean(), "return": returns.mean()}))
