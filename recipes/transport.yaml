# The quickstart: four robots with GSP carry the payload across the open arena.
# These are the defaults, like every setting that is not here.
num_robots: 4
gsp: true
num_steps: 400000
