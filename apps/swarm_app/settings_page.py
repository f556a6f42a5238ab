"""The text of docs/swarm-settings.md. Running this module prints it."""

import sys

from runkit import config_reference
from swarm_app.config import SwarmConfig

REWRITE_COMMAND = "uv run python -m swarm_app.settings_page > docs/swarm-settings.md"

_INTRODUCTION = f"""# Swarm settings

Every flag of `train-swarm`. In a YAML file, `--learning-scheme` is `learning_scheme` in any letter case. Every \
true|false flag `--x` also has `--no-x`. The quickstart overrides many of these defaults: see \
[Training a swarm](swarm.md#settings).

This page is generated from the schema, by `{REWRITE_COMMAND}`.

"""


def settings_page() -> str:
    return _INTRODUCTION + config_reference(SwarmConfig)


if __name__ == "__main__":
    sys.stdout.write(settings_page())
