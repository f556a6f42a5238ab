# Trains against examples/wheel_speeds.c. docs/outside-simulators.md builds and starts it.
simulator: argos

learning_scheme: DDQN
hidden_sizes: [64, 64]
gamma: 0.9
lr: 2.0e-3
weight_decay: 0
batch_size: 64
learn_every: 2
warmup: 200
replace_target_counter: 100
eps_dec: 1.0e-3
eps_min: 0.05

num_steps: 5000
lr_decay_steps: 5000
log_interval: 1000
eval_interval: 5000
eval_episodes: 100
