# Does GSP help? Seven ways to learn the obstacle task with equal budgets, then tests in scenarios none was trained in.
seeds: [1, 2, 3, 4, 5]
grid:
  arm:
    no-gsp: {gsp: false}
    mlp: {}
    recurrent: {recurrent: true}
    attention: {attention: true}
    ring: {neighbors: true}
    global-knowledge: {gsp: false, global_knowledge: true}
    # Chosen by gsp-variants.yaml.
    velocity: {gsp_target: velocity, gsp_horizon: 5, broadcast: true, gsp_prediction_scale: 2}
tests:
  2 obstacles: &test {eval_seed: 1, eval_episodes: 500, eval_ablations: true}
  4 obstacles: {<<: *test, num_obstacles: 4}
  gate: {<<: *test, num_obstacles: 0, use_gate: true}
  failures: {<<: *test, max_num_robot_failures: 2, chance_failure: 1}
  prism: {<<: *test, payload_shape: prism}
  8 robots: {<<: *test, num_robots: 8}
  16 robots: {<<: *test, num_robots: 16}
keep_checkpoints: 1

num_robots: 4
num_obstacles: 2
action_repeat: 20
# The published mask, which does not hide the teammates of a larger swarm or a polygon's sides.
prox_filter_angle_deg: 60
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
warmup: 1000
eps_dec: 5.0e-5
eps_min: 0.05

gsp: true
pooling: false
gsp_message: drive
gsp_prediction_scale: 5.729578
gsp_hidden_sizes: [64, 64]
gsp_batch_size: 128
# Used with --recurrent or --attention.
recurrent_embedding_size: 32
recurrent_hidden_size: 32
recurrent_num_layers: 1
meta_param_size: 16
attention_embedding_size: 32

num_worlds: 64
num_steps: 4000000
lr_decay_steps: 4000000
log_interval: 50000
eval_interval: 200000
