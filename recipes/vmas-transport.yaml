# VMAS's transport, as BenchMARL sets it up: four agents push a heavy box to its goal. It needs the vmas extra.
simulator: vmas:transport
simulator_arguments: {n_agents: 4}

learning_scheme: MAPPO
continuous_actions: true
gamma: 0.97
batch_size: 2048
entropy_coef: 0

num_worlds: 512
num_steps: 6000000
eval_episodes: 200
