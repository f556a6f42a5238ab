# Does GSP help? Eight ways to learn informed.yaml's task with equal budgets, then tests in scenarios none was trained in.
# Each arm's lr and entropy_coef gave it the best return in gsp-tuning.yaml.
seeds: [1, 2, 3, 4, 5]
grid:
  arm:
    no-messages: {gsp: false, lr: 2.0e-3, entropy_coef: 0.05}
    noise: {gsp_placebo: true, gsp_target: goal, gsp_message: none, gsp_observation: true, lr: 2.0e-3, entropy_coef: 0.02}
    raw-ring: &raw
      {gsp: false, raw_messages: true, gsp_message: goal, message_bits: 8, neighbors: true, lr: 2.0e-3, entropy_coef: 0.02}
    raw-broadcast: {<<: *raw, neighbors: false, broadcast: true}
    mlp: &gsp {gsp_target: goal, gsp_message: goal, message_bits: 8, neighbors: true, lr: 2.0e-3, entropy_coef: 0.02}
    recurrent: {<<: *gsp, recurrent: true, entropy_coef: 0.05}
    attention: {<<: *gsp, attention: true, entropy_coef: 0.05}
    global-knowledge: {gsp: false, global_knowledge: true, informed_robots: null, lr: 2.0e-3, entropy_coef: 0.05}
tests:
  as trained: {eval_seed: 1, eval_episodes: 500, eval_ablations: true}
  half lost: {eval_seed: 1, eval_episodes: 500, message_loss: 0.5}
  2 steps late: {eval_seed: 1, eval_episodes: 500, message_delay: 2}
  noisy: {eval_seed: 1, eval_episodes: 500, bearing_noise: 10, distance_noise: 0.05}
  8 robots: {eval_seed: 1, eval_episodes: 500, num_robots: 8, ground_friction: 70}
keep_checkpoints: 1

informed_robots: 1
ground_friction: 35
num_steps: 3000000
eval_interval: 150000
