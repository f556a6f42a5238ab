"""The built-in simulator as the far end of `train-swarm --simulator argos`."""

from swarm_app.serving import main

if __name__ == "__main__":
    raise SystemExit(main())
