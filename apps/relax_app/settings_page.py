"""The text of docs/llm/reference/settings.md. Running this module prints it."""

import sys

from relax_app.config import TrainConfig
from runkit import config_reference

REWRITE_COMMAND = "uv run python -m relax_app.settings_page > docs/llm/reference/settings.md"

_INTRODUCTION = f"""# LLM settings

These are all the flags of `train-llm`. In a YAML file or a call to `train`, `--num-rollout` is `num_rollout`. \
Every true|false flag `--x` also has `--no-x`. Some defaults [follow from other settings](runs.md#derived-settings).

This page is generated from the schema, by `{REWRITE_COMMAND}`.

"""


def settings_page() -> str:
    return _INTRODUCTION + config_reference(TrainConfig)


if __name__ == "__main__":
    sys.stdout.write(settings_page())
