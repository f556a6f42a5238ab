"""The text of docs/swarm/reference/settings.md. Running this module prints it."""

import sys

from runkit import config_reference
from swarm_app.defaults import shown_schema

REWRITE_COMMAND = "uv run python -m swarm_app.settings_page > docs/swarm/reference/settings.md"

_INTRODUCTION = f"""# Swarm settings

These are all the flags of `train-swarm`. In a YAML file, `--learning-scheme` is `learning_scheme` in any letter \
case. Every true|false flag `--x` also has `--no-x`. The defaults are those of the built-in simulator. Some follow \
the task, the learner or the run's length: see [Defaults](training.md#defaults).

This page is generated from the schema, by `{REWRITE_COMMAND}`.

"""


def settings_page() -> str:
    return _INTRODUCTION + config_reference(shown_schema())


if __name__ == "__main__":
    sys.stdout.write(settings_page())
