"""Hands a bucket to launched SGLang servers where it lies: in shared memory, or on a GPU by CUDA IPC."""

import base64
import pickle
import shutil
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing import reductions

from relax_backends.sglang.weight_update import Bucket

_DEVICE_ARGUMENT = 6
"""Of `rebuild_cuda_tensor`."""
_SHARED_MEMORY = "/dev/shm"


def can_share(device: torch.device, size: int) -> bool:
    """A container may have very little shared memory."""
    return device.type == "cuda" or shutil.disk_usage(_SHARED_MEMORY).free > 2 * size


def allocate(device: torch.device, size: int) -> Tensor:
    if device.type == "cuda":
        return torch.empty(size, dtype=torch.uint8, device=device)
    # A named file, because only a child process could be passed a file descriptor.
    return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_using_filename_cpu(size))


def update_request(bucket: Bucket, first_gpu: int, ranks: int) -> dict[str, Any]:
    """The body of `/update_weights_from_tensor`, for a server whose GPUs begin at this process's `first_gpu`."""
    metadata, start = [], 0
    for name, tensor in bucket.tensors:
        span = {"start_idx": start, "end_idx": start + tensor.nbytes, "numel": tensor.nbytes}
        metadata.append(SimpleNamespace(name=name, shape=tensor.shape, dtype=tensor.dtype, **span))
        start += tensor.nbytes
    payloads = []
    for rank in range(ranks):
        flat = _on_gpu(bucket.flat, first_gpu + rank, rank) if bucket.flat.is_cuda else _on_host(bucket.flat)
        payloads.append(base64.b64encode(pickle.dumps({"flattened_tensor": flat, "metadata": metadata})).decode())
    return {"serialized_named_tensors": payloads, "load_format": "flattened_bucket"}


def release(device: torch.device) -> None:
    """Give back the GPU memory of buckets that the servers are done with."""
    if device.type == "cuda":
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()


@dataclass(frozen=True)
class _Rebuilt:
    """Unpickles as `function(*arguments)`."""

    function: Any
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        return self.function, self.arguments


def _on_gpu(flat: Tensor, own_index: int, servers_index: int) -> _Rebuilt:
    # Torch keeps an exported allocation alive until the server has dropped it.
    function, arguments = reductions.reduce_tensor(flat.to(torch.device("cuda", own_index)))
    return _Rebuilt(function, (*arguments[:_DEVICE_ARGUMENT], servers_index, *arguments[_DEVICE_ARGUMENT + 1 :]))


def _on_host(flat: Tensor) -> _Rebuilt:
    """What torch sends under its `file_system` strategy, which it would otherwise take from a global setting."""
    storage: Any = flat.untyped_storage()
    file = _Rebuilt(reductions.rebuild_storage_filename, (torch.UntypedStorage, *storage._share_filename_cpu_()))
    storage._shared_incref()
    typed = _Rebuilt(reductions.rebuild_typed_storage, (file, flat.dtype))
    return _Rebuilt(reductions.rebuild_tensor, (Tensor, typed, (0, flat.shape, flat.stride(), False)))
