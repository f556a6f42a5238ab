# Swing a pendulum up, with TD3. --learning-scheme DDPG and SAC work too.
# With --hidden-observations 2 its velocity is unseen, which takes --learning-scheme RDDPG.
simulator: Pendulum-v1

hidden_sizes: [64, 64]
gamma: 0.98
lr: 2.0e-3

num_steps: 30000
eval_episodes: 20
