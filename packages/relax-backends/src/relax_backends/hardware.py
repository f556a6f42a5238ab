"""The device that a run uses, and its memory."""

import ctypes
import mmap
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch
from torch import Tensor

from relax_backends.config import ModelConfig
from relax_core import InputError

GIB = 2**30
_HUGE_PAGE = 2**21
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def choose_device(config: ModelConfig) -> torch.device:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise InputError("device: torch finds no CUDA device. Use --device cpu, or install a CUDA build of torch.")
    return torch.device("cuda" if config.device != "cpu" and torch.cuda.is_available() else "cpu")


def choose_dtype(config: ModelConfig, device: torch.device) -> torch.dtype:
    suits_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    use_bfloat16 = config.dtype == "bfloat16" or (config.dtype == "auto" and suits_bfloat16)
    return torch.bfloat16 if use_bfloat16 else torch.float32


def choose_kernels(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> str:
    """The name of a form of the fast path's kernels."""
    if config.kernels == "reference":
        return "reference"
    if device.type == "cpu":
        return "cpu" if dtype is torch.float32 else "reference"
    # Triton supports NVIDIA's GPUs from Ampere on.
    return "cuda" if find_spec("triton") and torch.cuda.get_device_capability(device) >= (8, 0) else "reference"


def total_memory(device: torch.device) -> int:
    """Total bytes rather than free bytes, so that a resumed run derives the same settings from it."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def available_host_memory() -> int:
    """What can be allocated now without swapping, and without reaching a container's limit."""
    available = psutil.virtual_memory().available
    for limit in filter(Path.exists, _CONTAINER_LIMITS):
        if (text := limit.read_text().strip()).isdigit() and (usage := limit.with_name("memory.stat")).exists():
            # The kernel reclaims cached files, so they are not counted. The two versions of cgroups differ in names.
            used = dict(line.split() for line in usage.read_text().splitlines())
            held = sum(int(used.get(kind, 0)) for kind in ("anon", "total_rss", "shmem"))
            available = min(available, int(text) - held)
    return available


def host_memory_per_gpu() -> int:
    """One process's share, if every GPU of the machine has a process. Ray hides the other GPUs from torch."""
    return total_memory(torch.device("cpu")) // max(1, len(list(Path("/dev").glob("nvidia[0-9]*"))))


def on_huge_pages(tensor: Tensor) -> Tensor:
    """Ask Linux for huge pages for a new CPU tensor. Filling it then takes one page fault instead of 512."""
    if tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE and (advice := getattr(mmap, "MADV_HUGEPAGE", None)):
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        length = (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(length), advice)
    return tensor


def release_memory(device: torch.device) -> None:
    """Hand back what torch's allocator holds unused, so that another process or a large tensor can have it."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


def free_gpu_memory(device: torch.device) -> int:
    release_memory(device)
    return int(torch.cuda.mem_get_info(device)[0])
