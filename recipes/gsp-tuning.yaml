# Chooses each arm's settings for gsp-study.yaml from the same four, on other seeds and starts than its own.
seeds: [101, 102]
grid:
  arm:
    no-messages: {gsp: false}
    noise: {gsp_placebo: true, gsp_target: goal, gsp_message: none, gsp_observation: true}
    raw-ring: &raw {gsp: false, raw_messages: true, gsp_message: goal, message_bits: 8, neighbors: true}
    raw-broadcast: {<<: *raw, neighbors: false, broadcast: true}
    mlp: &gsp {gsp_target: goal, gsp_message: goal, message_bits: 8, neighbors: true}
    recurrent: {<<: *gsp, recurrent: true}
    attention: {<<: *gsp, attention: true}
    global-knowledge: {gsp: false, global_knowledge: true, informed_robots: null}
  lr: [5.0e-4, 2.0e-3]
  entropy_coef: [0.02, 0.05]

informed_robots: 1
ground_friction: 35
num_steps: 1000000
eval_seed: 2
eval_episodes: 200
eval_interval: 1000000
keep_checkpoints: 1
