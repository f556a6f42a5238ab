# The quickstart's task and learner in a running CoppeliaSim. See docs/swarm/guides/coppeliasim.md.
# Steps are dear here, so by default each gets an update: the quickstart's 50,000, from an eighth of its steps.
simulator: coppeliasim
log_interval: 1000
