"""What is installed on the machine, and what it has room for."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from tempfile import TemporaryDirectory

import psutil
import torch
from packaging.requirements import Requirement

from relax_backends.doctor.config import DoctorConfig, Finding
from relax_backends.hardware import GIB, total_memory
from relax_backends.sglang.inside.supported_sglang import SGLANG_VERSION

_SHOWN = ("torch", "transformers", "triton", "numba")
_SECONDS = 180
_ALL_REDUCE = """
import sys, torch, torch.distributed as d
rank, size, backend = int(sys.argv[1]), int(sys.argv[2]), sys.argv[4]
if backend == "nccl":
    torch.cuda.set_device(rank)
d.init_process_group(backend, store=d.FileStore(sys.argv[3], size), rank=rank, world_size=size)
d.all_reduce(ones := torch.ones(2**20, device="cuda" if backend == "nccl" else "cpu"))
assert (ones == size).all(), "the sum is wrong"
d.destroy_process_group()
"""


def versions() -> Finding:
    found = {name: metadata.version(name) for name in _SHOWN if any(metadata.distributions(name=name))}
    detail = ", ".join(
        [f"Python {platform.python_version()}", *(f"{name} {number}" for name, number in found.items())]
    )
    # A checkout that is run without being installed has no requirements to compare with.
    stated = [
        Requirement(line) for own in metadata.distributions(name="relax-backends") for line in own.requires or ()
    ]
    if unmet := [
        str(wanted) for wanted in stated if wanted.name in found and found[wanted.name] not in wanted.specifier
    ]:
        return Finding("note", "Versions", f"{detail}. The tested versions are {' and '.join(unmet)}")
    return Finding("ok", "Versions", detail)


def resources(config: DoctorConfig, device: torch.device) -> Iterator[Finding]:
    if device.type == "cuda":
        gpu, (free, total) = torch.cuda.get_device_properties(device), torch.cuda.mem_get_info(device)
        detail = (
            f"{torch.cuda.device_count()} x {gpu.name}, compute capability {gpu.major}.{gpu.minor}, CUDA "
            f"{torch.version.cuda}; {free / GIB:.1f} of {total / GIB:.1f} GiB free"
        )
        is_busy = free < 0.85 * total
        yield Finding("note" if is_busy else "ok", "GPU", detail + ". A run plans for all of it" * is_busy)
    elif config.device == "auto" and shutil.which("nvidia-smi"):
        yield Finding(
            "fault", "GPU", "there is a driver, but torch finds no GPU. Compare nvidia-smi with torch's CUDA"
        )
    else:
        yield Finding("ok", "CPU", f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}")
    free, total = psutil.virtual_memory().available, total_memory(torch.device("cpu"))
    yield Finding("ok", "Memory", f"{min(free, total) / GIB:.1f} of {total / GIB:.1f} GiB free")
    folder = next(path for path in [config.save.absolute(), *config.save.absolute().parents] if path.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        yield Finding("fault", "Disk", f"{folder} is not a folder that you can write to")
    else:
        # A checkpoint holds float32 weights and Adam's two moments.
        free = shutil.disk_usage(folder).free
        yield Finding(
            "ok", "Disk", f"{free / 1e9:,.0f} GB free in {folder}; a checkpoint takes 12 GB a billion parameters"
        )


def triton_compiler() -> Finding:
    """Triton builds a launcher in C when it first runs."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "gcc"
    include = f"-I{sysconfig.get_paths()['include']}"
    works, output = _run([compiler, include, "-fsyntax-only", "-xc", "-"], "#include <Python.h>\n")
    detail = f"{compiler}, with Python's headers" if works else f"Triton needs gcc and Python's headers: {output}"
    return Finding("ok" if works else "fault", "C compiler", detail)


def nccl() -> Finding:
    """A sum over all of the machine's GPUs, with a process each."""
    if failures := all_reduce_failures("nccl", count := torch.cuda.device_count()):
        return Finding("fault" if count > 1 else "note", "NCCL", f"an all-reduce failed: {failures[0]}")
    version = ".".join(map(str, torch.cuda.nccl.version()))
    return Finding("ok", "NCCL", f"{version} summed over {count} GPU(s)")


def all_reduce_failures(backend: str, count: int) -> list[str]:
    with TemporaryDirectory() as folder, ThreadPoolExecutor(count) as threads:
        shared = str(count), f"{folder}/store", backend
        commands = [[sys.executable, "-c", _ALL_REDUCE, str(rank), *shared] for rank in range(count)]
        return [output for works, output in threads.map(_run, commands) if not works]


def megatron(python: str | None, device: torch.device) -> Iterator[Finding]:
    works, output = _version(python, "megatron.core")
    yield _optional("Megatron", works, output, python, "--megatron-python")
    if works and device.type == "cuda":
        works, output = _version(python, "transformer_engine.pytorch", "transformer_engine")
        slow = f"Megatron will use its slower torch layers, and loop over experts in Python: {output}"
        yield Finding("ok" if works else "note", "TransformerEngine", output if works else slow)


def sglang(python: str | None, device: torch.device) -> Iterator[Finding]:
    works, output = _run([_expanded(python), "-c", "from importlib.metadata import version; print(version('sglang'))"])
    if works and output.partition("+")[0] != SGLANG_VERSION:
        yield Finding("fault" if python else "note", "SGLang", f"{output}, but we support {SGLANG_VERSION}")
    else:
        yield _optional("SGLang", works, output, python, "--sglang-python")
    if works and device.type == "cuda":
        yield from sglang_compilers(needed=bool(python))


def sglang_compilers(*, needed: bool = True) -> Iterator[Finding]:
    """What SGLang needs on a machine with GPUs."""
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    for subject, command in (
        ("nvcc", [shutil.which("nvcc") or f"{home}/bin/nvcc", "--version"]),
        ("C++20 compiler", [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", "-xc++", "-"]),
    ):
        works, output = _run(command, "#include <concepts>\n")
        detail = output or command[0] if works else f"SGLang compiles kernels when it starts, and needs it: {output}"
        yield Finding("ok" if works else "fault" if needed else "note", subject, detail)


def _optional(subject: str, works: bool, output: str, python: str | None, flag: str) -> Finding:
    if works:
        return Finding("ok", subject, output)
    return (
        Finding("fault", subject, output)
        if python
        else Finding("note", subject, f"not here. To check it, give {flag}")
    )


def _version(python: str | None, module: str, package: str | None = None) -> tuple[bool, str]:
    return _run([_expanded(python), "-c", f"import {module}; print({package or module}.__version__)"])


def _expanded(python: str | None) -> str:
    return os.path.expanduser(python) if python else sys.executable  # noqa: PTH111


def _run(command: list[str], given: str = "") -> tuple[bool, str]:
    """Whether it succeeded, and the last line that it wrote."""
    try:
        done = subprocess.run(command, input=given, capture_output=True, text=True, errors="replace", timeout=_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, f"{command[0]}: {getattr(error, 'strerror', None) or f'no answer in {_SECONDS} s'}"
    return not done.returncode, (done.stderr if done.returncode else done.stdout).strip().rpartition("\n")[2]
