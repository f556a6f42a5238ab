"""A simulator of your own, in which three robots on a line share a policy and learn to meet."""

import numpy as np

from gsp_agents import Actor, Spec, Step, TrainingLoop, evaluate

ROBOTS, TIME_LIMIT = 3, 30


class Rendezvous:
    """An `Environment`, less the `state` and `restore` that only `TrainingLoop.save` and `restore` need."""

    def __init__(self, worlds):
        self.spec = Spec(worlds=worlds, robots=ROBOTS, observation_size=1, action_count=3)

    def reset(self, seed, *, held_out=False):
        self.rng = np.random.default_rng([seed, held_out])
        self.places, self.ticks = np.zeros((self.spec.worlds, ROBOTS)), np.zeros(self.spec.worlds, int)
        self.ended, self.ready = np.ones(self.spec.worlds, bool), np.ones(self.spec.worlds, bool)

    def send(self, world_ids, actions):
        self.places[world_ids] += 0.1 * (actions - 1)
        self.ticks[world_ids] += 1
        self.ready[world_ids] = True

    def receive(self):
        ids = np.flatnonzero(self.ready)
        begins = self.ended[ids]  # The row after an episode's last is the first of the next.
        self.places[ids[begins]], self.ticks[ids[begins]] = self.rng.uniform(-1, 1, (begins.sum(), ROBOTS)), 0
        offsets = self.places[ids].mean(axis=1, keepdims=True) - self.places[ids]
        met, late = ~begins & (np.ptp(offsets, axis=1) < 0.2), self.ticks[ids] == TIME_LIMIT
        self.ended[ids], self.ready[ids] = met | late, False
        return Step(
            world_ids=ids,
            observation=offsets[..., None],
            reward=np.where(begins[:, None], 0, -np.abs(offsets)),
            alive=np.ones(offsets.shape, bool),
            terminated=met,
            truncated=late & ~met,
            interrupted=np.zeros(len(ids), bool),
            success=met,
        )

    def close(self):
        pass


settings = {"gamma": 0.9, "lr": 3e-3, "learn_every": 4, "eps_dec": 2e-3, "replace_target_counter": 50, "device": "cpu"}
environment = Rendezvous(worlds=8)
actor = Actor(settings, environment.spec)
before = evaluate(actor.team(100), Rendezvous(worlds=100))
TrainingLoop(actor, environment).run(steps=5000)
after = evaluate(actor.team(100), Rendezvous(worlds=100))
print(f"Of 100 held-out starts, they meet in {before.successes.sum()} untrained and {after.successes.sum()} trained")
