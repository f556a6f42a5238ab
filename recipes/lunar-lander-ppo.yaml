# Land between the flags, with PPO. It needs the box2d extra, which `make setup` installs.
simulator: LunarLander-v3

learning_scheme: IPPO
gamma: 0.995
gae_lambda: 0.97
rollout_length: 128

num_worlds: 16
num_steps: 600000
eval_episodes: 100
