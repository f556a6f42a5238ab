# Land between the flags. It needs the box2d extra, which `make setup` installs.
simulator: LunarLander-v3

learn_every: 4
eps_dec: 1.0e-4

num_worlds: 16
num_steps: 400000
eval_episodes: 20
