# VMAS's navigation, as BenchMARL sets it up: three agents reach their goals without colliding. It needs the vmas extra.
simulator: vmas:navigation
simulator_arguments: {n_agents: 3, shared_rew: false}

learning_scheme: MAPPO
continuous_actions: true
gamma: 0.9
gae_lambda: 0.6
lr: 2.0e-3
batch_size: 1536
entropy_coef: 0

num_worlds: 256
num_steps: 600000
eval_episodes: 200
