# MPE's simple_spread: three agents cover three landmarks without colliding. It needs the pettingzoo extra.
simulator: pettingzoo:mpe2.simple_spread_v4:parallel_env

learning_scheme: MAPPO
gamma: 0.95
gae_lambda: 0.8
lr: 2.0e-3
batch_size: 768

num_worlds: 64
rollout_length: 26
num_steps: 400000
