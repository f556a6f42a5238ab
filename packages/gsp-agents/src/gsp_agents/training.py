"""The training loop, and the CPU settings that suit it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from gsp_agents import storage
from gsp_agents.actor import Actor
from gsp_agents.environment import Environment


class TrainingLoop:
    """Resets `environment` with the actor's seed, then acts and learns in turn."""

    def __init__(self, actor: Actor, environment: Environment) -> None:
        actor.reset_episodes(environment.spec)
        self.actor, self._environment = actor, environment
        self.episodes = 0
        self._updates_owed = 0.0
        self._returns = np.zeros(actor.spec.worlds)
        self._sums: dict[str, tuple[Any, int]] = {}
        environment.reset(actor.config.seed)
        self._act()

    def run(self, steps: float, should_stop: Callable[[], bool] = lambda: False) -> None:
        """Train until the actor has taken `steps` steps in all. Splitting a run into calls changes no result."""
        while self.actor.steps < steps and not should_stop():
            self._environment.send(self._world_ids, self._actions)
            self._learn(len(self._world_ids))  # An external simulator steps in the meantime.
            self._act()

    def take_metrics(self) -> dict[str, float]:
        """Means since the last call. Raises FloatingPointError if learning has diverged."""
        means = {f"train/{name}": float(total) / count for name, (total, count) in sorted(self._sums.items())}
        if "success_rate" in self._sums:  # Divide by all episodes, as some tasks report only their successes.
            means["train/success_rate"] = self._sums["success_rate"][0] / self._sums["return"][1]
        self._sums = {}
        _require_finite(means)
        exploration = (
            {"train/epsilon": self.actor.epsilon} if self.actor.config.scheme.exploration == "epsilon" else {}
        )
        return {**means, **exploration, "train/updates": self.actor.updates, "train/episodes": self.episodes}

    def save(self, path: storage.PathLike) -> None:
        """The loop's and the environment's state. The actor is saved separately.

        Raises FloatingPointError, and writes nothing, if a loss since the last `take_metrics` was not finite.
        """
        sums = {name: (float(total), count) for name, (total, count) in self._sums.items()}
        _require_finite({f"train/{name}": total for name, (total, _) in sums.items()})
        header = {"episodes": self.episodes, "updates_owed": self._updates_owed, "sums": sums}
        header["action_rules"] = self.actor.spec.action_rules
        arrays = {"world_ids": self._world_ids, "actions": self._actions, "returns": self._returns}
        storage.write(path, "training loop", header, {"loop": arrays, "environment": self._environment.state()})

    def restore(self, path: storage.PathLike) -> None:
        """Follow this with the actor's own `restore`."""
        header, groups = storage.read(path, "training loop")
        # Actions saved under other action masks may be illegal now. In that case, keep the fresh episodes.
        if header.get("action_rules", []) == self.actor.spec.action_rules:
            self._environment.restore(groups.get("environment", {}))
            arrays = groups["loop"]
            self._world_ids, self._actions, self._returns = arrays["world_ids"], arrays["actions"], arrays["returns"]
        self.episodes, self._updates_owed, self._sums = header["episodes"], header["updates_owed"], header["sums"]

    def _act(self) -> None:
        step = self._environment.receive()
        self._world_ids, self._actions = step.world_ids, self.actor.act(step)
        self._returns[step.world_ids] += step.team_reward
        for row in np.flatnonzero(step.ended):
            if not step.interrupted[row]:
                self.episodes += 1
                self._accumulate("return", float(self._returns[step.world_ids[row]]))
                if step.success is not None:
                    self._accumulate("success_rate", float(step.success[row]))
            self._returns[step.world_ids[row]] = 0

    def _learn(self, steps: int) -> None:
        config = self.actor.config
        earned = 1 if config.scheme.is_on_policy else steps / config.learn_every  # A rollout is used once it is full.
        due, self._updates_owed = divmod(self._updates_owed + earned, 1)
        for _ in range(int(due)):
            for name, value in self.actor.learn().items():
                self._accumulate(name, value)

    def _accumulate(self, name: str, value: Any) -> None:
        """Losses are summed as tensors, so that no update waits for the device."""
        total, count = self._sums.get(name, (0.0, 0))
        self._sums[name] = (value + total, count + 1)


def _require_finite(metrics: dict[str, float]) -> None:
    if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
        raise FloatingPointError(f"{broken[0]} is no longer finite")


@contextmanager
def cpu_threads(count: int) -> Iterator[None]:
    """Within the block, torch uses `count` threads and flushes denormal numbers to zero."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    # The weights and Adam state of dead units decay into denormals, which a CPU multiplies many times slower.
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(before)
