# Does GSP help on heavy-load.yaml's task, where every robot's bearings are biased?
# This lr and entropy_coef gave every arm its best return in gsp-heavy-tuning.yaml.
seeds: [1, 2, 3, 4, 5]
grid:
  arm:
    no-messages: {gsp: false}
    no-messages-lstm: {gsp: false, use_lstm: true}
    recurrent:
      gsp_target: bearing
      gsp_message: none
      gsp_observation: true
      recurrent: true
      gsp_learning_frequency: 1
      mem_size: 2000000
    global-knowledge: {gsp: false, global_knowledge: true, bearing_bias: 0}
tests:
  as trained: {eval_seed: 1, eval_episodes: 500, eval_ablations: true}
keep_checkpoints: 1

ground_friction: 50
bearing_bias: 55
force_sensor: true
proximity_penalty: 0
action_repeat: 10
lr: 2.0e-3
entropy_coef: 0.05
gamma: 0.985
gae_lambda: 0.9
batch_size: 1024
num_worlds: 128
num_steps: 3000000
eval_interval: 150000
