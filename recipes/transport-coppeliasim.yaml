# The quickstart's task in a running CoppeliaSim, with DDQN. See docs/swarm/guides/coppeliasim.md.
# Steps are dear here, so by default each gets an update, and there are 50,000.
simulator: coppeliasim
log_interval: 1000
