# Land between the flags. It needs the box2d extra, which `make setup` installs.
simulator: LunarLander-v3

learning_scheme: DDQN
hidden_sizes: [128, 128]
gamma: 0.99
n_step: 3
reward_scale: 0.1
lr: 1.0e-3
weight_decay: 0
huber: true
batch_size: 128
mem_size: 200000
learn_every: 4
replace_target_counter: 250
eps_dec: 1.0e-4
eps_min: 0.05

num_worlds: 16
num_steps: 400000
lr_decay_steps: 400000
log_interval: 10000
eval_interval: 50000
eval_episodes: 20
