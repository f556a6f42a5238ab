# Swing a pendulum up. --learning-scheme DDPG works too.
# With --hidden-observations 2 its velocity is unseen, which takes --learning-scheme RDDPG --batch-size 32.
simulator: Pendulum-v1

learning_scheme: TD3
hidden_sizes: [64, 64]
gamma: 0.98
n_step: 3
reward_scale: 0.1
lr: 2.0e-3
alpha: 2.0e-3
beta: 2.0e-3
tau: 0.02
weight_decay: 0
batch_size: 128
learn_every: 2
noise: 0.2

# Used by RDDPG.
recurrent_embedding_size: 32
recurrent_hidden_size: 32
recurrent_num_layers: 1
meta_param_size: 16

num_worlds: 8
num_steps: 30000
lr_decay_steps: 30000
log_interval: 2000
eval_interval: 10000
eval_episodes: 20
