# What might make GSP help? Short runs that choose a variant for gsp-study.yaml, on other seeds and starts than its own.
# But for turn-unscaled, the scales bring the prediction's spread to about 1.
seeds: [101, 102, 103]
grid:
  arm:
    no-gsp: {gsp: false}
    turn: {}
    turn-unscaled: {gsp_prediction_scale: 1}
    turn-5-steps: {gsp_horizon: 5}
    velocity: &velocity {gsp_target: velocity, broadcast: true, gsp_prediction_scale: 2}
    velocity-5-steps: {<<: *velocity, gsp_horizon: 5}
tests:
  2 obstacles: &test {eval_seed: 2, eval_episodes: 500, eval_ablations: true}
  4 obstacles: {<<: *test, num_obstacles: 4}
  gate: {<<: *test, num_obstacles: 0, use_gate: true}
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

num_worlds: 64
num_steps: 600000
lr_decay_steps: 600000
log_interval: 50000
eval_interval: 100000
