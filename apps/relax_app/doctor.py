"""`train-llm doctor`."""

import sys
from collections.abc import Sequence

import relax_backends
from relax_core import InputError
from runkit import Layer, parse_flags, resolve

_DESCRIPTION = "Check in a few minutes whether this machine is ready to train. It needs no model and no network."


def doctor_command(argv: Sequence[str]) -> int:
    flags = parse_flags(relax_backends.DoctorConfig, argv, prog="train-llm doctor", description=_DESCRIPTION)
    if flags.config:
        raise InputError("doctor checks the machine, and takes no --config. To check a job, use --dry-run.")
    config = resolve(relax_backends.DoctorConfig, Layer(flags.values, "command line"))
    faults = 0
    for finding in relax_backends.diagnose(config):
        faults += finding.verdict == "fault"
        sys.stdout.write(f"{finding.verdict:<7}{finding.subject + ':':<12} {finding.detail}\n")
        sys.stdout.flush()
    sys.stdout.write(f"Not ready: {faults} fault(s).\n" if faults else "Ready.\n")
    return 1 if faults else 0
