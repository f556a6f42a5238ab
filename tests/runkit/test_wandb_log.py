import os
import subprocess
import sys

import pytest

CHECK = "from runkit import WandbConfig, check_wandb; check_wandb(WandbConfig(use_wandb=True))"


@pytest.mark.parametrize(("mode", "is_refused"), [("online", True), ("offline", False)])
def test_wandb_without_a_login_is_refused_unless_it_is_offline(tmp_path, mode, is_refused):
    """In a process of its own, as W&B reads its environment once."""
    pytest.importorskip("wandb")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "NETRC"))}
    environment |= {"HOME": str(tmp_path), "WANDB_MODE": mode, "WANDB_ERROR_REPORTING": "false"}
    environment |= {"WANDB_BASE_URL": "http://127.0.0.1:1"}
    (work := tmp_path / "work").mkdir()
    pipes = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", CHECK], env=environment, cwd=work, timeout=120, **pipes)
    assert (done.returncode, "UsageError: use_wandb" in done.stderr) == (is_refused, is_refused), done.stderr
    assert not list(work.iterdir())
