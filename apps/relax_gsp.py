"""The three commands. Each trainer installs without the other's packages, so a command first checks for its own."""

import sys
from importlib.util import find_spec

LLM_PACKAGES = ("relax-backends", "relax-core", "relax-dcs", "relax-rollout")
SWARM_PACKAGES = ("gsp-agents", "gsp-buffers", "swarm-sim", "swarm-zmq")


def train_llm() -> int:
    _require("train-llm", LLM_PACKAGES)
    from relax_app.cli import main

    return main()


def train_swarm() -> int:
    _require("train-swarm", SWARM_PACKAGES)
    from swarm_app.cli import main

    return main()


def serve_swarm() -> int:
    _require("serve-swarm", SWARM_PACKAGES)
    from swarm_app.serving import main

    return main()


def _require(command: str, packages: tuple[str, ...]) -> None:
    if missing := [name for name in packages if find_spec(name.replace("-", "_")) is None]:
        # The advice gives paths, because pip would look a bare name up on a public index.
        paths = " ".join(f"./packages/{name}" for name in packages)
        sys.stderr.write(f"error: {command} needs {', '.join(missing)}. In the repository, run: pip install {paths}\n")
        raise SystemExit(2)
