# Four robots with GSP carry the payload past two obstacles.
num_obstacles: 2
num_steps: 1000000
