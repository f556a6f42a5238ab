# Trains in the built-in simulator, for foot-bots in ARGoS. See docs/swarm/guides/argos.md.
num_robots: [4, 16]

# The payload's turn over one tick is mostly jitter, which no two physics engines share. Its velocity is not.
gsp_target: velocity
neighbors: true
