"""Deep RL with Global State Prediction for robot swarms. With no arguments it runs the quickstart."""

from swarm_app.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
