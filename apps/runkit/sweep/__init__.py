"""Many runs from one config: seeds, a grid of settings, and tests of each trained policy.

An app subclasses `SweepApp` and passes it to `run_sweep`.
"""

# Every name imported here is for the apps.
# mypy: implicit-reexport
# ruff: noqa: F401

from runkit.sweep.app import ReportColumns, SweepApp
from runkit.sweep.arms import Arm, arms_of
from runkit.sweep.config import Settings, SweepConfig
from runkit.sweep.driver import run_sweep
from runkit.sweep.grid import runs_of
from runkit.sweep.process import POLL_SECONDS, Job, Launch, cpu_count, run_in_process
from runkit.sweep.report import write_sweep_report
from runkit.sweep.results import Metrics, Outcome, Result, Results
