"""Deep RL with Global State Prediction for robot swarms. With no arguments it runs the quickstart."""

from relax_gsp import train_swarm

if __name__ == "__main__":
    raise SystemExit(train_swarm())
