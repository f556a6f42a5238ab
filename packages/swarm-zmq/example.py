"""Both ends of the protocol over loopback. The trainer's end steers two robots' wheels to the speeds asked of them."""

import threading

import numpy as np

from swarm_zmq import EventKind, Handshake, SimulatorEnd, TrainerEnd

ROBOTS, EPISODES, TIME_LIMIT = 2, 5, 40


def simulate(ports):
    """A robot observes how far each wheel is from its target speed."""
    rng = np.random.default_rng(0)
    with SimulatorEnd(ports, Handshake(robots=ROBOTS, observation_size=2), timeout=30) as end:
        state = end.blank_state()
        for _ in range(EPISODES):
            state.observations[:] = rng.uniform(-1, 1, (ROBOTS, 2))
            for tick in range(TIME_LIMIT + 1):
                state.reached_goal = np.abs(state.observations).max() < 0.01
                state.episode_done = state.reached_goal or tick == TIME_LIMIT
                end.send(0, state)
                (reply,) = end.receive()
                if state.episode_done:
                    break
                state.observations -= reply.actions[:, :2]
        end.finish(0)


reached = 0
with TrainerEnd([0], timeout=30) as trainer:  # Port 0 is any free one.
    threading.Thread(target=simulate, args=[trainer.ports]).start()
    while not trainer.worlds[0].finished:
        for world, kind, state in trainer.receive():
            if kind is EventKind.STATE:
                increments, let_go = state.observations.clip(-0.1, 0.1), np.zeros(ROBOTS)
                trainer.reply(world, np.column_stack([increments, let_go]))
            elif kind is EventKind.EPISODE_END:
                reached += state.reached_goal
                trainer.reply(world)
print(f"{reached} of {EPISODES} episodes reached the goal")
