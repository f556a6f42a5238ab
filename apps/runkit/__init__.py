"""What both apps need around training: settings, the run folder, progress, reports and sweeps. It is internal."""

from runkit.atomic import share_like, write_atomically
from runkit.bootstrap import Estimate, bootstrap
from runkit.checkpoints import CheckpointChoice, Checkpoints
from runkit.config_file import read_config, setting_name
from runkit.destination import Destination, home_expanded, resumed_config
from runkit.disk import check_disk, checkpoints_at_once
from runkit.entry import run_main
from runkit.errors import UsageError, did_you_mean
from runkit.flags import parse_flags
from runkit.folder_checks import check_writable
from runkit.json_lines import read_lines
from runkit.layers import Layer, resolve, with_chosen
from runkit.metrics_log import read_metrics
from runkit.out_of_memory import explaining_out_of_memory
from runkit.ownership import CHECKPOINTS, CONFIG, VIEWS, check_is_run, has_signature
from runkit.progress import Progress
from runkit.reference import config_reference
from runkit.report import Section, table, write_report
from runkit.report_command import report_command
from runkit.result import RunResult, printed
from runkit.run_description import RunDescription
from runkit.run_folder import RunFolder
from runkit.run_options import RunOptions, api_layers
from runkit.samples import read_preview, read_samples, sample_steps
from runkit.saved_checkpoint import SavedCheckpoint
from runkit.saved_run import SavedRun
from runkit.schema import flag_name, spell
from runkit.secrets import masked, require_variables, scrubbed
from runkit.stop_signal import StopSignal
from runkit.wandb_log import WandbConfig, check_wandb, wandb_log

__all__ = [
    "CHECKPOINTS",
    "CONFIG",
    "VIEWS",
    "CheckpointChoice",
    "Checkpoints",
    "Destination",
    "Estimate",
    "Layer",
    "Progress",
    "RunDescription",
    "RunFolder",
    "RunOptions",
    "RunResult",
    "SavedCheckpoint",
    "SavedRun",
    "Section",
    "StopSignal",
    "UsageError",
    "WandbConfig",
    "api_layers",
    "bootstrap",
    "check_disk",
    "check_is_run",
    "check_wandb",
    "check_writable",
    "checkpoints_at_once",
    "config_reference",
    "did_you_mean",
    "explaining_out_of_memory",
    "flag_name",
    "has_signature",
    "home_expanded",
    "masked",
    "parse_flags",
    "printed",
    "read_config",
    "read_lines",
    "read_metrics",
    "read_preview",
    "read_samples",
    "report_command",
    "require_variables",
    "resolve",
    "resumed_config",
    "run_main",
    "sample_steps",
    "scrubbed",
    "setting_name",
    "share_like",
    "spell",
    "table",
    "wandb_log",
    "with_chosen",
    "write_atomically",
    "write_report",
]
