# Balance a pole. --learning-scheme DQN works too, and IPPO needs no recipe.
simulator: CartPole-v1

hidden_sizes: [64, 64]
n_step: 20
reward_scale: 0.03
lr: 5.0e-3
huber: false
mem_size: 100000
learn_every: 8
replace_target_counter: 25
eps_dec: 2.0e-3
eps_min: 0.3

num_worlds: 32
num_steps: 50000
eval_episodes: 20
