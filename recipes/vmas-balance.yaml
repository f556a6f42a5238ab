# VMAS's balance, as BenchMARL sets it up: four agents lift a ball on a beam to its goal. It needs the vmas extra.
simulator: vmas:balance
simulator_arguments: {n_agents: 4}

learning_scheme: MAPPO
continuous_actions: true
gamma: 0.95
gae_lambda: 0.9
lr: 2.0e-3
batch_size: 2048
entropy_coef: 0

num_worlds: 256
num_steps: 600000
eval_episodes: 200
