"""`--megatron-python`: restarts the command there, because a Ray driver and its workers need the same Python."""

import os
import shutil
import sys
from collections.abc import Sequence

from relax_app.config import TrainConfig
from relax_core import InputError
from runkit import home_expanded

_RELAUNCHED = "RELAX_RELAUNCHED"


def relaunch_for_megatron(config: TrainConfig, argv: Sequence[str]) -> None:
    """Returns only if the command is to go on in this interpreter."""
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
