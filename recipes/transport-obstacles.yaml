# Four robots with GSP carry the payload past two obstacles.
num_obstacles: 2

num_steps: 2000000
# Epsilon reaches its floor after 152,000 steps. Delete this line for a much shorter run.
eps_dec: 5.0e-5
log_interval: 50000
