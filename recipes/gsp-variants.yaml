# Other ways to learn informed.yaml's task, and two easier tasks. No arm is tuned.
seeds: [101, 102, 103]
grid:
  arm:
    goal: &goal {gsp_target: goal, gsp_message: goal, message_bits: 8, neighbors: true}
    goal-end-to-end: {<<: *goal, gsp_end_to_end: true}
    ddqn: &ddqn {<<: *goal, learning_scheme: DDQN}
    ddqn-dueling: {<<: *ddqn, dueling: true}
    ddqn-dueling-end-to-end: {<<: *ddqn, dueling: true, gsp_end_to_end: true}
    turn: {}
    no-messages-lstm: {gsp: false, use_lstm: true}
    felt-no-messages: {force_sensor: true, gsp: false}
    felt-net-force: {force_sensor: true, gsp_target: force, gsp_message: force, message_bits: 8, neighbors: true}
    light-no-messages: {ground_friction: 1.49, gsp: false}
    all-informed-no-messages: &easy {ground_friction: 1.49, informed_robots: null, gsp: false}
    all-informed-turn: {<<: *easy, gsp: true}
tests:
  as trained: {eval_seed: 2, eval_episodes: 500, eval_ablations: true}
keep_checkpoints: 1

informed_robots: 1
ground_friction: 35
num_steps: 1000000
eval_interval: 1000000
