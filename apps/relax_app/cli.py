"""The `train-llm` command."""

import os
import shutil
import sys
from collections.abc import Sequence
from itertools import pairwise

from relax_app.api import run
from relax_app.config import TrainConfig
from relax_app.doctor import doctor_command
from relax_app.layering import compose, is_beyond_the_schema
from relax_app.report import headline, redraw
from relax_app.status import describe_run
from relax_core import InputError, RunError
from relax_rollout import AgentConfig
from runkit import Layer, home_expanded, parse_flags, printed, report_command, resolve, run_main

_RELAUNCHED = "RELAX_RELAUNCHED"
_DESCRIPTION = (
    "RL post-training for language models. Without --config or --prompt-data it runs the quickstart. "
    "`train-llm doctor` checks this machine, "
    "`train-llm status RUN` shows what a run is doing, and `train-llm report RUN...` redraws and compares reports."
)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    return run_main(lambda: _run(arguments), usage_errors=(InputError,), failures=(RunError,))


def _run(argv: Sequence[str]) -> int:
    if argv and argv[0] == "status":
        if len(argv) != 2:
            raise InputError("status takes one run folder: train-llm status RUN")
        sys.stdout.write(describe_run(home_expanded(argv[1])))
        return 0
    if argv and argv[0] == "report":
        report_command(argv[1:], prog="train-llm", own_setting="hf_checkpoint", redraw=redraw, headline=headline)
        return 0
    if argv and argv[0] == "doctor":
        return doctor_command(argv[1:])
    for flag, value in pairwise(argv):
        if flag == "--agent-env":  # Relax's takes several variables, and the parser would only fail on the second.
            resolve(AgentConfig, Layer({"agent_env": value}, "command line"))
    flags = parse_flags(
        TrainConfig, argv, prog="train-llm", description=_DESCRIPTION, also_accepts=is_beyond_the_schema
    )
    config = compose(flags.config, Layer(flags.values, "command line"))
    relaunch_for_megatron(config, argv)
    result = run(config, owns_process=True)
    sys.stdout.write(printed(result, dry_run=config.dry_run, eval_only=config.eval_only))
    return result.exit_code


def relaunch_for_megatron(config: TrainConfig, argv: Sequence[str]) -> None:
    """Restart the command under --megatron-python, because a Ray driver and its workers need the same Python."""
    wanted = config.trains and config.trainer.python(config)
    if os.environ.pop(_RELAUNCHED, None) or not wanted:
        return
    if not (found := shutil.which(home_expanded(wanted))):
        if config.dry_run:
            return
        raise InputError(f"megatron_python: there is no program {wanted}. In the repository, run: make backends")
    # Not resolved: a virtual environment's interpreter is a link to one that lacks its packages.
    if (python := os.path.abspath(found)) != sys.executable:  # noqa: PTH100
        os.execve(python, [python, "-P", "-m", "relax_app", *argv], os.environ | {_RELAUNCHED: "1"})
