# Balance a pole. --learning-scheme DQN works too.
simulator: CartPole-v1

learning_scheme: DDQN
hidden_sizes: [128, 128]
gamma: 0.995
n_step: 10
reward_scale: 0.1
lr: 1.0e-3
weight_decay: 0
batch_size: 128
learn_every: 4
replace_target_counter: 200
eps_dec: 2.0e-4
eps_min: 0.1

num_worlds: 8
num_steps: 100000
lr_decay_steps: 100000
eval_interval: 20000
eval_episodes: 20
