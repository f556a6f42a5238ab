# A bar 3 m long must be turned through two gaps of 1.2 m that are not in line. See docs/swarm/guides/coordination.md.
payload_shape: bar
walls:
  - [0, -5, 0, -0.7]
  - [0, 0.7, 0, 5]
  - [2, -5, 2, 1.8]
  - [2, 3.2, 2, 5]
start_x: [-3.5, -2]
start_y: [-2.5, 2.5]
goal_radius: 0.5

progress_reward: path
# There is no way through that does not brush the walls.
proximity_penalty: 0

gamma: 0.97
gae_lambda: 0.9
entropy_coef: 0.02
batch_size: 1024
num_worlds: 128
num_steps: 1500000
