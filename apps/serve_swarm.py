"""Serves the built-in simulator to `train-swarm --simulator argos`, over the ARGoS wire protocol."""

from relax_gsp import serve_swarm

if __name__ == "__main__":
    raise SystemExit(serve_swarm())
