"""The `train-llm` command."""

import json
import sys
from collections.abc import Sequence

from relax_app.api import run
from relax_app.config import TrainConfig
from relax_app.layering import compose
from relax_core import InputError, RunError
from runkit import Layer, parse_flags, run_main

_DESCRIPTION = "RL post-training for language models. Without --config or --prompt-data it runs the quickstart."


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    return run_main(lambda: _run(arguments), mistakes=(InputError,), failures=(RunError,))


def _run(argv: Sequence[str]) -> int:
    flags = parse_flags(TrainConfig, argv, prog="train-llm", description=_DESCRIPTION)
    config = compose(flags.config, Layer(flags.values, "command line"))
    result = run(config, owns_process=True)
    if config.dry_run:
        sys.stdout.writelines(f"{title}: {text}\n" for title, text in result.plan.items())
    elif config.eval_only:
        sys.stdout.writelines(json.dumps(row) + "\n" for row in result.metrics)
    return result.exit_code
