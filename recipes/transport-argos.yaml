# The quickstart's task and learner over the ARGoS protocol. docs/outside-simulators.md starts the far end.
simulator: argos
port: [20001, 20002, 20003, 20004, 20005, 20006, 20007, 20008, 20009, 20010, 20011, 20012, 20013, 20014, 20015, 20016]
num_robots: 4
action_repeat: 20
observation_scaling: transport

learning_scheme: DDQN
hidden_sizes: [128, 128]
gamma: 0.99
n_step: 5
reward_scale: 0.005
lr: 5.0e-4
weight_decay: 0
batch_size: 256
mem_size: 400000
# Every tick is a round trip, so this takes a quarter of the quickstart's steps and learns twice as often.
learn_every: 4
replace_target_counter: 250
eps_dec: 1.5e-4
eps_min: 0.05

gsp: true
gsp_message: drive
gsp_prediction_scale: 1
gsp_hidden_sizes: [64, 64]
gsp_batch_size: 128

num_steps: 100000
lr_decay_steps: 100000
log_interval: 5000
eval_interval: 100000
eval_episodes: 100
