import os
import signal
from pathlib import Path

import pytest

from end_to_end.jobs import column
from end_to_end.test_curriculum import THIRDS, remembered
from on_ray.drivers import resource, status
from runkit import Checkpoints


@pytest.mark.ray
def test_pass_rates_outlive_the_rollout_role(drivers):
    Path("thirds.py").write_text(THIRDS)
    drivers.start(
        f"--config job.yaml --fully-async {resource()} --max-staleness 2 --prompt-sampler pass-rate --lr 1e-5 "
        "--custom-rm-path thirds.py:reward --num-rollout 100000 --save-interval 100000 --save run"
    )
    drivers.until(lambda: status("run").get("version", 0) > 2)
    os.kill(status("run")["services"]["rollout"]["pids"][0], signal.SIGKILL)
    drivers.until(lambda: status("run")["restarts"])
    version = status("run")["version"]
    drivers.until(lambda: status("run")["version"] > version + 2)
    drivers.process.terminate()
    drivers.finish(143)
    drivers.expect_none_left()

    step = Checkpoints("run").steps()[-1]
    ledger, skipped = Checkpoints("run").read(step)[1]["ledger"], sum(column("run", "sampler/skipped").values())
    assert remembered("run")["PassRateSampler"]["groups"] == [ledger["trained"]] == [2 * step]
    assert sum(ledger["filtered"].values()) == skipped > 0
    assert ledger["issued"] == 2 * step + skipped + len(ledger["waiting"])
