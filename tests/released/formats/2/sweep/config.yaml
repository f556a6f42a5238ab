# Run folder format 2
gsp_hidden_sizes:
- 4
gsp_batch_size: 4
warmup: 8
hidden_sizes:
- 4
batch_size: 4
learn_every: 1.0
mem_size: 48
device: cpu
num_robots: 2
max_ticks: 200
seeds:
- 1
tests:
  gate:
    use_gate: true
num_steps: 24
log_interval: 20000
eval_interval: 40000
eval_episodes: 2
num_worlds: 1

recurrent_embedding_size: 32  # derived: 32
recurrent_hidden_size: 32  # derived: 32
recurrent_num_layers: 1  # derived: 1
meta_param_size: 16  # derived: 16
gsp: true  # derived: true
gsp_message: drive  # derived: "drive"
attention_embedding_size: 32  # derived: 32
gsp_prediction_scale: 1.0  # derived: 1.0
eps_min: 0.05  # derived: 0.05
eps_dec: 0.104  # derived: 0.104
eps_decay_episodes: null  # derived: null
noise: 0.2  # derived: 0.2
learning_scheme: DDQN  # derived: "DDQN"
gamma: 0.99  # derived: 0.99
n_step: 5  # derived: 5
reward_scale: 0.005  # derived: 0.005
lr: 0.0005  # derived: 0.0005
alpha: 0.001  # derived: 0.001
beta: 0.002  # derived: 0.002
lr_decay_steps: 24  # derived: 24
lr_decay_episodes: null  # derived: null
weight_decay: 0.0  # derived: 0.0
huber: false  # derived: false
replace_target_counter: 250  # derived: 250
tau: 0.02  # derived: 0.02
observation_scaling: transport  # derived: "transport"
min_max_action: 0.1  # derived: 0.1
action_repeat: 20  # derived: 20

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
recurrent: false  # default: false
attention: false  # default: false
neighbors: false  # default: false
broadcast: false  # default: false
neighbor_hops: 1  # default: 1
gsp_target: turn  # default: "turn"
gsp_horizon: 1  # default: 1
gsp_training: regression  # default: "regression"
gsp_sequence_length: 5  # default: 5
gsp_label_scale: 100.0  # default: 100.0
gsp_min_max_action: 1.0  # default: 1.0
gsp_lr: null  # default: null
gsp_learning_frequency: 4  # default: 4
epsilon: 1.0  # default: 1.0
max_grad_norm: null  # default: null
priority_exponent: 0.0  # default: 0.0
importance_exponent: 0.5  # default: 0.5
update_actor_iter: 2  # default: 2
sequence_length: 16  # default: 16
burn_in: 4  # default: 4
cuda_graphs: false  # default: false
global_knowledge: false  # default: false
seed: 0  # default: 0
distance_noise: 0.0  # default: 0.0
bearing_noise: 0.0  # default: 0.0
proximity_noise: 0.0  # default: 0.0
payload_mass:  # default: [100.0]
- 100.0
ground_friction:  # default: [1.49]
- 1.49
wheel_traction:  # default: [15.0]
- 15.0
payload_shape: disc  # default: "disc"
mass_offset: 0.0  # default: 0.0
num_obstacles: 0  # default: 0
use_gate: false  # default: false
gate_min: 4.0  # default: 4.0
gate_curriculum: 0  # default: 0
max_num_robot_failures: 0  # default: 0
chance_failure: 0.25  # default: 0.25
prox_filter_angle_deg: null  # default: null
options_per_action: 3  # default: 3
grid: {}  # default: {}
jobs: null  # default: null
ray_address: null  # default: null
num_episodes: null  # default: null
eval_seed: 0  # default: 0
eval_ablations: false  # default: false
save: null  # default: null
load: null  # default: null
fine_tune: null  # default: null
fine_tune_checkpoint: last  # default: "last"
overwrite: false  # default: false
keep_checkpoints: 2  # default: 2
checkpoint: last  # default: "last"
eval_only: false  # default: false
baseline: null  # default: null
export_onnx: null  # default: null
export_only: false  # default: false
threads: 1  # default: 1
dry_run: false  # default: false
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
