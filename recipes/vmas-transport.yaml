# VMAS's transport, as BenchMARL sets it up: four agents push a heavy box to its goal. It needs the vmas extra.
# The reward is shared and rare, and QMIX learns from it far sooner than MAPPO does.
simulator: vmas:transport
simulator_arguments: {n_agents: 4}

learning_scheme: QMIX
hidden_sizes: [64, 64]
gamma: 0.95
reward_scale: 10
lr: 2.0e-3
batch_size: 1024
learn_every: 32

num_worlds: 512
num_steps: 3000000
eval_episodes: 200
