"""Writes the two settings pages of the docs from the schemas: uv run scripts/settings_pages.py"""

from pathlib import Path

from relax_app import TrainConfig
from runkit import config_reference
from swarm_app.defaults import shown_schema

DOCS = Path(__file__).parents[1] / "docs"
GENERATED = "This page is generated from the schema, by `uv run scripts/settings_pages.py`."
LLM = """# LLM settings

These are all the flags of `train-llm`. In a YAML file or a call to `train`, `--num-rollout` is `num_rollout`. \
Every true|false flag `--x` also has `--no-x`. Some defaults [follow from other settings](runs.md#derived-settings)."""
SWARM = """# Swarm settings

These are all the flags of `train-swarm`. In a YAML file, `--learning-scheme` is `learning_scheme` in any letter \
case. Every true|false flag `--x` also has `--no-x`. The defaults are those of the built-in simulator. Some follow \
the task, the learner or the run's length: see [Defaults](training.md#defaults)."""


def pages() -> dict[Path, str]:
    return {
        DOCS / product / "reference/settings.md": f"{introduction}\n\n{GENERATED}\n\n{config_reference(schema)}"
        for product, introduction, schema in (("llm", LLM, TrainConfig), ("swarm", SWARM, shown_schema()))
    }


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
