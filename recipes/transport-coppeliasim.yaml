# The quickstart's task and learner in a running CoppeliaSim. docs/coppeliasim.md says how to build the scene.
simulator: coppeliasim
num_robots: 4
action_repeat: 20
observation_scaling: transport

learning_scheme: DDQN
hidden_sizes: [128, 128]
n_step: 5
gamma: 0.99
reward_scale: 0.005
lr: 5.0e-4
weight_decay: 0
batch_size: 256
mem_size: 400000
replace_target_counter: 250
eps_dec: 5.0e-5
eps_min: 0.05
# Steps are dear here, so each gets an update: the quickstart's 50,000, from an eighth of its steps.
learn_every: 1

gsp: true
gsp_message: drive
gsp_prediction_scale: 1
gsp_hidden_sizes: [64, 64]
gsp_batch_size: 128

num_steps: 50000
lr_decay_steps: 50000
log_interval: 1000
eval_interval: 5000
