# Run folder format 2
learning_scheme: MAPPO
informed_robots: 1
ground_friction:
- 35.0
seeds:
- 1
- 2
- 3
- 4
- 5
grid:
  arm:
    no-messages:
      gsp: false
      lr: 0.002
      entropy_coef: 0.05
    noise:
      gsp_placebo: true
      gsp_target: goal
      gsp_message: none
      gsp_observation: true
      lr: 0.002
      entropy_coef: 0.02
    raw-ring:
      gsp: false
      raw_messages: true
      gsp_message: goal
      message_bits: 8
      neighbors: true
      lr: 0.002
      entropy_coef: 0.02
    raw-broadcast:
      gsp: false
      raw_messages: true
      gsp_message: goal
      message_bits: 8
      neighbors: false
      lr: 0.002
      entropy_coef: 0.02
      broadcast: true
    mlp:
      gsp_target: goal
      gsp_message: goal
      message_bits: 8
      neighbors: true
      lr: 0.002
      entropy_coef: 0.02
    recurrent:
      gsp_target: goal
      gsp_message: goal
      message_bits: 8
      neighbors: true
      lr: 0.002
      entropy_coef: 0.05
      recurrent: true
    attention:
      gsp_target: goal
      gsp_message: goal
      message_bits: 8
      neighbors: true
      lr: 0.002
      entropy_coef: 0.05
      attention: true
    global-knowledge:
      gsp: false
      global_knowledge: true
      informed_robots: null
      lr: 0.002
      entropy_coef: 0.05
tests:
  as trained:
    eval_seed: 1
    eval_episodes: 500
    eval_ablations: true
  half lost:
    eval_seed: 1
    eval_episodes: 500
    message_loss: 0.5
  2 steps late:
    eval_seed: 1
    eval_episodes: 500
    message_delay: 2
  noisy:
    eval_seed: 1
    eval_episodes: 500
    bearing_noise: 10
    distance_noise: 0.05
  8 robots:
    eval_seed: 1
    eval_episodes: 500
    num_robots: 8
    ground_friction: 70
jobs: 1
num_steps: 3000000
eval_interval: 150000
keep_checkpoints: 1

recurrent_embedding_size: 32  # derived: 32
recurrent_hidden_size: 32  # derived: 32
recurrent_num_layers: 1  # derived: 1
meta_param_size: 16  # derived: 16
gsp: true  # derived: true
gsp_message: drive  # derived: "drive"
gsp_hidden_sizes:  # derived: [64, 64]
- 64
- 64
attention_embedding_size: 32  # derived: 32
gsp_prediction_scale: 1.0  # derived: 1.0
gsp_batch_size: 128  # derived: 128
warmup: 1000  # derived: 1000
eps_min: 0.05  # derived: 0.05
eps_dec: 6.67e-06  # derived: 6.67e-06
eps_decay_episodes: null  # derived: null
noise: 0.2  # derived: 0.2
rollout_length: 16  # derived: 16
gae_lambda: 0.8  # derived: 0.8
entropy_coef: 0.05  # derived: 0.05
normalize_observations: false  # derived: false
hidden_sizes:  # derived: [64, 64]
- 64
- 64
gamma: 0.95  # derived: 0.95
n_step: 5  # derived: 5
reward_scale: 0.005  # derived: 0.005
lr: 0.002  # derived: 0.002
alpha: 0.001  # derived: 0.001
beta: 0.002  # derived: 0.002
lr_decay_steps: 3000000  # derived: 3000000
lr_decay_episodes: null  # derived: null
weight_decay: 0.0  # derived: 0.0
max_grad_norm: 1.0  # derived: 1.0
huber: false  # derived: false
batch_size: 256  # derived: 256
learn_every: 8.0  # derived: 8.0
mem_size: 50000  # derived: 50000
replace_target_counter: 250  # derived: 250
tau: 0.02  # derived: 0.02
observation_scaling: transport  # derived: "transport"
pooling: true  # derived: true
min_max_action: 0.1  # derived: 0.1
action_repeat: 20  # derived: 20
log_interval: 150000  # derived: 150000
num_worlds: 64  # derived: 64

use_wandb: false  # default: false
wandb_project: null  # default: null
wandb_group: null  # default: null
wandb_mode: null  # default: null
custom_reward: null  # default: null
custom_observation: null  # default: null
custom_message: null  # default: null
custom_target: null  # default: null
custom_predictor: null  # default: null
custom_learner: null  # default: null
custom_arguments: {}  # default: {}
callbacks: []  # default: []
message_loss: 0.0  # default: 0.0
message_delay: 0  # default: 0
raw_messages: false  # default: false
recurrent: false  # default: false
attention: false  # default: false
neighbors: false  # default: false
broadcast: false  # default: false
neighbor_hops: 1  # default: 1
message_bits: 32  # default: 32
gsp_target: turn  # default: "turn"
gsp_observation: false  # default: false
gsp_end_to_end: false  # default: false
gsp_placebo: false  # default: false
gsp_horizon: 1  # default: 1
gsp_training: regression  # default: "regression"
gsp_sequence_length: 5  # default: 5
gsp_label_scale: 100.0  # default: 100.0
gsp_min_max_action: 1.0  # default: 1.0
gsp_lr: null  # default: null
gsp_learning_frequency: 4  # default: 4
epsilon: 1.0  # default: 1.0
ppo_epochs: 4  # default: 4
clip_range: 0.2  # default: 0.2
value_coef: 0.5  # default: 0.5
use_lstm: false  # default: false
continuous_actions: null  # default: null
lr_warmup_steps: null  # default: null
priority_exponent: 0.0  # default: 0.0
importance_exponent: 0.5  # default: 0.5
update_actor_iter: 2  # default: 2
sequence_length: 16  # default: 16
burn_in: 4  # default: 4
initial_temperature: 0.1  # default: 0.1
target_entropy: null  # default: null
dueling: false  # default: false
mixer_size: 32  # default: 32
compile: true  # default: true
cuda_graphs: true  # default: true
global_knowledge: false  # default: false
seed: 0  # default: 0
device: auto  # default: "auto"
walls: []  # default: []
wall_thickness: 0.2  # default: 0.2
start_x: null  # default: null
start_y: null  # default: null
goal_x:  # default: [4.5]
- 4.5
goal_y:  # default: [0.0]
- 0.0
goal_radius: 2.0  # default: 2.0
progress_reward: direction  # default: "direction"
proximity_penalty: 1.0  # default: 1.0
force_sensor: false  # default: false
bearing_bias: 0.0  # default: 0.0
distance_noise: 0.0  # default: 0.0
bearing_noise: 0.0  # default: 0.0
proximity_noise: 0.0  # default: 0.0
payload_mass:  # default: [100.0]
- 100.0
wheel_traction:  # default: [15.0]
- 15.0
payload_shape: disc  # default: "disc"
mass_offset: 0.0  # default: 0.0
num_robots: 4  # default: 4
num_obstacles: 0  # default: 0
use_gate: false  # default: false
gate_min: 4.0  # default: 4.0
gate_curriculum: 0  # default: 0
max_num_robot_failures: 0  # default: 0
chance_failure: 0.25  # default: 0.25
max_ticks: 4500  # default: 4500
prox_filter_angle_deg: null  # default: null
options_per_action: 3  # default: 3
ray_address: null  # default: null
save: null  # default: null
load: null  # default: null
overwrite: false  # default: false
checkpoint: last  # default: "last"
eval_only: false  # default: false
export_only: false  # default: false
dry_run: false  # default: false
num_episodes: null  # default: null
eval_episodes: null  # default: null
eval_seed: 0  # default: 0
eval_ablations: false  # default: false
fine_tune: null  # default: null
fine_tune_checkpoint: last  # default: "last"
baseline: null  # default: null
export_onnx: null  # default: null
export_c: null  # default: null
export_c_weights: float32  # default: "float32"
threads: 1  # default: 1
coppelia_robot: /Robot#  # default: "/Robot#"
coppelia_left_motor: /LeftMotor  # default: "/LeftMotor"
coppelia_right_motor: /RightMotor  # default: "/RightMotor"
coppelia_sensor: /Sensor#  # default: "/Sensor#"
coppelia_payload: /Payload  # default: "/Payload"
coppelia_goal: /Goal  # default: "/Goal"
coppelia_obstacle: /Obstacle#  # default: "/Obstacle#"
coppelia_gate: /Gate#  # default: "/Gate#"
coppelia_wheel_radius: 0.03  # default: 0.03
coppelia_sensor_inset: 0.005  # default: 0.005
port: null  # default: null
host: 127.0.0.1  # default: "127.0.0.1"
simulator_timeout: 60.0  # default: 60.0
simulator: builtin  # default: "builtin"
simulator_arguments: {}  # default: {}
hidden_observations: []  # default: []
