"""Builds the simulator written in C, and finds the compiler for exported policies."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "examples" / "wheel_speeds.c"
STRICT_GCC = ["gcc", "-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"]


def require_gcc() -> None:
    if not shutil.which("gcc"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs gcc")


def compile_c_example(folder: Path) -> Path:
    """The program, built in `folder`. Without a compiler or libzmq the test skips, except in CI, where it fails."""
    probe = folder / "probe.c"
    probe.write_text("#include <zmq.h>\nint main(void) { return !zmq_ctx_new(); }\n")
    if not shutil.which("cc") or _compile(probe, folder).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs a C compiler and libzmq (Debian: libzmq3-dev)")
    built = _compile(SOURCE, folder)
    assert built.returncode == 0, built.stderr
    return folder / SOURCE.stem


def _compile(source: Path, folder: Path) -> subprocess.CompletedProcess[str]:
    command = ["cc", "-Wall", "-Wextra", "-Werror", "-O2", source, "-o", folder / source.stem, "-lzmq", "-lm"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)
