# Run folder format 1
use_wandb: false
wandb_project: null
wandb_group: null
wandb_mode: null
custom_reward: null
custom_observation: null
custom_message: null
custom_target: null
custom_predictor: null
custom_learner: null
custom_arguments: {}
callbacks: []
recurrent_embedding_size: 32
recurrent_hidden_size: 32
recurrent_num_layers: 1
meta_param_size: 16
message_loss: 0.0
message_delay: 0
gsp: true
recurrent: false
attention: false
neighbors: false
broadcast: false
neighbor_hops: 1
gsp_message: drive
gsp_target: turn
gsp_horizon: 1
gsp_training: regression
gsp_sequence_length: 5
gsp_hidden_sizes:
- 64
- 64
attention_embedding_size: 32
gsp_label_scale: 100.0
gsp_min_max_action: 1.0
gsp_prediction_scale: 5.729578
gsp_lr: null
gsp_batch_size: 128
gsp_learning_frequency: 4
warmup: 1000
epsilon: 1.0
eps_min: 0.05
eps_dec: 5e-05
noise: 0.1
learning_scheme: DDQN
hidden_sizes:
- 128
- 128
gamma: 0.99
n_step: 5
reward_scale: 0.005
lr: 0.0005
alpha: 0.001
beta: 0.002
lr_decay_steps: 4000000
weight_decay: 0.0
max_grad_norm: null
huber: false
batch_size: 256
learn_every: 8.0
mem_size: 1000000
priority_exponent: 0.0
importance_exponent: 0.5
replace_target_counter: 250
tau: 0.005
update_actor_iter: 2
sequence_length: 16
burn_in: 4
cuda_graphs: false
observation_scaling: transport
global_knowledge: false
seed: 0
device: auto
distance_noise: 0.0
bearing_noise: 0.0
proximity_noise: 0.0
payload_mass:
- 100.0
ground_friction:
- 1.49
wheel_traction:
- 15.0
payload_shape: disc
mass_offset: 0.0
num_robots: 4
num_obstacles: 2
use_gate: false
gate_min: 4.0
gate_curriculum: 0
max_num_robot_failures: 0
chance_failure: 0.25
max_ticks: 4500
prox_filter_angle_deg: 60.0
options_per_action: 3
min_max_action: 1.0
action_repeat: 20
seeds:
- 1
- 2
- 3
- 4
- 5
grid:
  arm:
    no-gsp:
      gsp: false
    mlp: {}
    recurrent:
      recurrent: true
    attention:
      attention: true
    ring:
      neighbors: true
    global-knowledge:
      gsp: false
      global_knowledge: true
    velocity:
      gsp_target: velocity
      gsp_horizon: 5
      broadcast: true
      gsp_prediction_scale: 2
tests:
  2 obstacles:
    eval_seed: 1
    eval_episodes: 500
    eval_ablations: true
  4 obstacles:
    eval_seed: 1
    eval_episodes: 500
    eval_ablations: true
    num_obstacles: 4
  gate:
    eval_seed: 1
    eval_episodes: 500
    eval_ablations: true
    num_obstacles: 0
    use_gate: true
  failures:
    eval_seed: 1
    eval_episodes: 500
    eval_ablations: true
    max_num_robot_failures: 2
    chance_failure: 1
  prism:
    eval_seed: 1
    eval_episodes: 500
    eval_ablations: true
    payload_shape: prism
  8 robots:
    eval_seed: 1
    eval_episodes: 500
    eval_ablations: true
    num_robots: 8
  16 robots:
    eval_seed: 1
    eval_episodes: 500
    eval_ablations: true
    num_robots: 16
jobs: null
ray_address: null
num_steps: 4000000
num_episodes: null
log_interval: 50000
eval_interval: 200000
eval_episodes: null
eval_seed: 0
eval_ablations: false
save: null
load: null
fine_tune: null
fine_tune_checkpoint: last
overwrite: false
keep_checkpoints: 1
checkpoint: last
eval_only: false
baseline: null
export_onnx: null
export_only: false
threads: 1
dry_run: false
coppelia_robot: /Robot#
coppelia_left_motor: /LeftMotor
coppelia_right_motor: /RightMotor
coppelia_sensor: /Sensor#
coppelia_payload: /Payload
coppelia_goal: /Goal
coppelia_obstacle: /Obstacle#
coppelia_gate: /Gate#
coppelia_wheel_radius: 0.03
coppelia_sensor_inset: 0.005
port: null
host: 127.0.0.1
simulator_timeout: 60.0
simulator: builtin
simulator_arguments: {}
hidden_observations: []
num_worlds: 64
