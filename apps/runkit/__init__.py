"""What both apps need around training: settings, the run folder, progress, reports and sweeps. It is internal."""

# Every name imported here is for the apps.
# mypy: implicit-reexport
# ruff: noqa: F401

from runkit.atomic import share_like, write_atomically
from runkit.chart import format_number
from runkit.checkpoints import CheckpointChoice, Checkpoints, split_checkpoint
from runkit.comparison_plot import Estimate
from runkit.config_file import read_config, setting_name
from runkit.destination import Destination, check_writable, home_expanded, resumed_config
from runkit.disk import check_disk, checkpoints_at_once
from runkit.entry import run_main
from runkit.errors import UsageError, did_you_mean, explaining_out_of_memory
from runkit.flags import parse_flags
from runkit.json_lines import read_lines
from runkit.layers import Layer, resolve, with_chosen
from runkit.manifest import FORMAT_VERSION
from runkit.ownership import (
    CONFIG,
    EVALUATIONS,
    SAMPLES,
    VIEWS,
    check_is_run,
    has_signature,
    sample_name,
    sample_steps,
)
from runkit.progress import Progress
from runkit.report import Section, table, template, write_report
from runkit.report_cli import report_command
from runkit.run_description import RunDescription
from runkit.run_folder import RunFolder
from runkit.run_options import RunOptions, RunResult, api_layers, printed
from runkit.saved_checkpoint import SavedCheckpoint
from runkit.saved_run import SavedRun, read_metrics, read_preview, read_samples
from runkit.schema import config_reference, flag_name, spell
from runkit.secrets import masked, require_variables, scrubbed
from runkit.stop_signal import StopSignal
from runkit.wandb_logging import WandbConfig, check_wandb, wandb_log
