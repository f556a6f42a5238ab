"""`train-swarm report`: a saved run's or sweep's report, drawn again."""

from collections.abc import Sequence

from runkit import CONFIG, Layer, SavedRun, resolve
from runkit.sweep import Results, runs_of, write_sweep_report
from swarm_app.config import SwarmConfig
from swarm_app.sweep import SwarmSweep


def redraw(run: SavedRun) -> Sequence[str]:
    """Returns the warnings."""
    config = resolve(SwarmConfig, Layer(run.settings, str(run.path / CONFIG)))
    if config.is_sweep:
        write_sweep_report(SwarmSweep(), run.path, runs_of(SwarmSweep(), config), Results(run.path))
        return []
    from swarm_app.report import redraw_run_report  # It imports torch.

    return redraw_run_report(run.path, config)
