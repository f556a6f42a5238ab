"""What every training app needs around its loop: settings, a run folder, progress and a report."""

from runkit.atomic import write_atomically
from runkit.checkpoints import CheckpointChoice, Checkpoints
from runkit.config_file import read_config
from runkit.destination import Destination, home_expanded, resumed_config
from runkit.entry import run_main
from runkit.errors import UsageError
from runkit.flags import Flags, parse_flags
from runkit.layers import Layer, resolve
from runkit.metrics_log import read_metrics
from runkit.progress import Progress
from runkit.reference import config_reference
from runkit.report import Section, table, write_report
from runkit.run_folder import RunFolder
from runkit.samples import read_preview, read_samples
from runkit.stop_signal import StopSignal
from runkit.wandb_log import WandbConfig, wandb_log

__all__ = [
    "CheckpointChoice",
    "Checkpoints",
    "Destination",
    "Flags",
    "Layer",
    "Progress",
    "RunFolder",
    "Section",
    "StopSignal",
    "UsageError",
    "WandbConfig",
    "config_reference",
    "home_expanded",
    "parse_flags",
    "read_config",
    "read_metrics",
    "read_preview",
    "read_samples",
    "resolve",
    "resumed_config",
    "run_main",
    "table",
    "wandb_log",
    "write_atomically",
    "write_report",
]
