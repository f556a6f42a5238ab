# The QMIX paper's two-step game. QMIX finds the return of 8, and --learning-scheme DDQN settles for 7.
# Run it from the repository's root. It needs the pettingzoo extra.
simulator: pettingzoo:examples/two_step_game.py:TwoStepGame
learning_scheme: QMIX

hidden_sizes: [64]
gamma: 0.99
n_step: 1
reward_scale: 1.0
lr: 3.0e-3
huber: false
batch_size: 64
learn_every: 2
replace_target_counter: 50
# Every action in training is random, as in the paper, so both learners get the same experience.
warmup: 100
eps_min: 1.0

num_worlds: 8
num_steps: 3000
eval_episodes: 1
