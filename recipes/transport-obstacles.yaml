# Four robots with GSP carry the payload past two obstacles.
num_obstacles: 2

num_steps: 2000000
eps_dec: 5.0e-5
log_interval: 50000
