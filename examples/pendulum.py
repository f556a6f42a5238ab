"""TD3 on Pendulum, in a loop of your own."""

from gsp_agents import Actor, ActorConfig, GymnasiumEnvironment, evaluate

config = ActorConfig(
    learning_scheme="TD3", hidden_sizes=(64, 64), gamma=0.98, n_step=3, reward_scale=0.1, tau=0.02, weight_decay=0
)
environment = GymnasiumEnvironment("Pendulum-v1", worlds=2)
actor = Actor(config, environment.spec)

environment.reset(seed=0)
while actor.steps < 30_000:
    step = environment.receive()
    environment.send(step.world_ids, actor.act(step))
    actor.learn()

print(evaluate(actor.team(20), GymnasiumEnvironment("Pendulum-v1", worlds=20)).metrics)
