"""Double DQN on CartPole, with gsp-agents as a library."""

from gsp_agents import Actor, GymnasiumEnvironment, TrainingLoop, evaluate

STEPS = 100_000
settings = {
    "learning_scheme": "DDQN",
    "hidden_sizes": [128, 128],
    "gamma": 0.995,
    "n_step": 10,
    "reward_scale": 0.1,
    "lr": 1e-3,
    "lr_decay_steps": STEPS,
    "weight_decay": 0,
    "batch_size": 128,
    "learn_every": 4,
    "replace_target_counter": 200,
    "eps_dec": 2e-4,
    "eps_min": 0.1,
}

environment = GymnasiumEnvironment("CartPole-v1", worlds=8)
actor = Actor(settings, environment.spec)
TrainingLoop(actor, environment).run(STEPS)
print(evaluate(actor.team(20), GymnasiumEnvironment("CartPole-v1", worlds=20)).metrics)
