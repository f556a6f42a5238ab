# The quickstart: four robots with GSP carry the payload across the open arena.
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
mem_size: 1000000
learn_every: 8
replace_target_counter: 250
eps_dec: 5.0e-5
eps_min: 0.05

gsp: true
gsp_message: drive
gsp_prediction_scale: 1
gsp_hidden_sizes: [64, 64]
gsp_batch_size: 128
# Used with --recurrent or --attention.
recurrent_embedding_size: 32
recurrent_hidden_size: 32
recurrent_num_layers: 1
meta_param_size: 16
attention_embedding_size: 32

num_worlds: 64
num_steps: 400000
lr_decay_steps: 400000
log_interval: 20000
eval_interval: 40000
