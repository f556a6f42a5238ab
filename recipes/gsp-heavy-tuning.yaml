# Chooses each arm's settings for gsp-heavy-study.yaml from the same four, on other seeds and starts than its own.
seeds: [101, 102]
grid:
  arm:
    no-messages: {gsp: false}
    no-messages-lstm: {gsp: false, use_lstm: true}
    recurrent:
      {gsp_target: bearing, gsp_message: none, gsp_observation: true, recurrent: true, gsp_learning_frequency: 1, mem_size: 2000000}
    global-knowledge: {gsp: false, global_knowledge: true, bearing_bias: 0}
  lr: [5.0e-4, 2.0e-3]
  entropy_coef: [0.02, 0.05]

ground_friction: 50
bearing_bias: 55
force_sensor: true
proximity_penalty: 0
action_repeat: 10
gamma: 0.985
gae_lambda: 0.9
batch_size: 1024
num_worlds: 128
num_steps: 1000000
eval_seed: 2
eval_episodes: 200
eval_interval: 1000000
keep_checkpoints: 1
