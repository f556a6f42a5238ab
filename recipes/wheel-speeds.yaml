# Trains against examples/wheel_speeds.c. docs/swarm/guides/external-simulator.md builds and starts it.
simulator: argos

hidden_sizes: [64, 64]
gamma: 0.9
n_step: 1
lr: 2.0e-3
huber: false
batch_size: 64
warmup: 200
replace_target_counter: 100
eps_dec: 1.0e-3

num_steps: 5000
eval_interval: 5000
eval_episodes: 100
