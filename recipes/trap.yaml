# A U-shaped trap, then a V-shaped barrier with a gap at its tip. See docs/swarm/guides/coordination.md.
walls:
  - [-4.5, 2.5, -2.5, 2.5]
  - [-2.5, 2.5, -2.5, -2.5]
  - [-2.5, -2.5, -4.5, -2.5]
  - [0, 1.2, 2.5, 5]
  - [0, -1.2, 2.5, -5]
goal_radius: 0.5

progress_reward: path
# The shortest way runs along the walls.
proximity_penalty: 0

gamma: 0.97
gae_lambda: 0.9
entropy_coef: 0.02
batch_size: 1024
num_worlds: 128
num_steps: 1500000
