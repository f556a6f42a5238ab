"""CartPole as a program for GSP-RL is written: a subclass of `Actor`, a config dict, and a loop of your own.

Double DQN balances the pole. With --gsp it also sees an attention predictor's guess at the pole's next turn.
"""

import argparse

import gymnasium
import numpy as np
import torch

from gsp_agents.compat import Actor

CONFIG = {
    "GAMMA": 0.99,
    "LR": 1e-3,
    "EPSILON": 1.0,
    "EPS_MIN": 0.05,
    "EPS_DEC": 2e-4,
    "BATCH_SIZE": 128,
    "MEM_SIZE": 100_000,
    "REPLACE_TARGET_COUNTER": 25,
    "GSP_LEARNING_FREQUENCY": 50,
    "GSP_BATCH_SIZE": 16,
    # Required, though only the continuous learners read them.
    "TAU": 0.005,
    "ALPHA": 1e-3,
    "BETA": 2e-3,
    "NOISE": 0.1,
    "UPDATE_ACTOR_ITER": 2,
    "WARMUP": 0,
}
POLE_ANGLE = 2
LABEL_SCALE = 10
FALL_COST = 10
FULL_SCORE = 500
TRIAL_SEEDS = range(1000, 1030)
FIRST_HELD_OUT_SEED = 2000


class Balancer(Actor):
    def __init__(self, gsp: bool) -> None:
        super().__init__(
            id=0,
            config=CONFIG,
            network="DDQN",
            input_size=4,
            output_size=2,
            min_max_action=1,
            meta_param_size=1,
            gsp=gsp,
            attention=gsp,
            gsp_input_size=4,
        )

    def with_prediction(self, observation: np.ndarray) -> np.ndarray:
        if not self.gsp:
            return observation
        return np.append(observation, self.choose_action(observation, self.gsp_networks))

    def play(self, env: gymnasium.Env, seed: int, *, test: bool) -> int:
        """One episode, and the steps that it lasted."""
        self.reset_attention_windows()
        observation, _ = env.reset(seed=seed)
        state, steps, over = self.with_prediction(observation), 0, False
        while not over:
            action = self.choose_action(state, self.networks, test)
            following, _, fell, timed_out, _ = env.step(action)
            next_state, steps, over = self.with_prediction(following), steps + 1, fell or timed_out
            if self.gsp and not test:
                turn = following[POLE_ANGLE] - observation[POLE_ANGLE]
                self.store_gsp_transition(observation, turn * LABEL_SCALE, 0, following, over)
            if not test:
                # A cost for falling ranks policies as a point for each step does, and keeps Q values near 0.
                # A time-out is not stored as done, as the pole would have stayed up.
                self.store_agent_transition(state, action, -FALL_COST * fell, next_state, fell)
                self.learn()
            observation, state = following, next_state
        return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gsp", action="store_true", help="add the predictor")
    parser.add_argument("--games", type=int, default=1000, help="the most episodes to train")
    parser.add_argument("--test-games", type=int, default=100, help="held-out episodes at the end")
    parser.add_argument("--save", help="a path for save_model")
    options = parser.parse_args()
    np.random.seed(options.seed)
    torch.manual_seed(options.seed)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Weight decay drives idle weights into denormal numbers, which are slow.

    env, agent = gymnasium.make("CartPole-v1"), Balancer(options.gsp)
    for game in range(1, options.games + 1):
        score = agent.play(env, np.random.randint(2**20, 2**31), test=False)
        if game % 20 == 0:
            print(f"game {game}: score {score}, epsilon {agent.epsilon:.2f}")
        if all(agent.play(env, seed, test=True) == FULL_SCORE for seed in TRIAL_SEEDS):
            break

    if options.save:
        agent.save_model(options.save)
    scores = [agent.play(env, FIRST_HELD_OUT_SEED + game, test=True) for game in range(options.test_games)]
    print(f"held-out mean after {agent.networks['learn_step_counter']} updates: {np.mean(scores):.1f}")


if __name__ == "__main__":
    main()
