"""Offloads tensors to host memory, so that another process can use the accelerator."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, UntypedStorage

from relax_backends.hardware import host_memory_per_gpu
from relax_core import RunError

_PINNED_MARGIN = 3


def on_accelerator(tensor: Tensor) -> bool:
    return not tensor.is_cpu


class Offload:
    """Frees and refills each tensor's storage in place, so tied weights, views and FSDP's references stay valid.

    An offloaded tensor has no memory, and may be read only through `readable`.
    """

    def __init__(self) -> None:
        self._host_copies: dict[UntypedStorage, UntypedStorage] = {}
        self._discarded: dict[UntypedStorage, int] = {}

    def require_awake(self) -> None:
        if self._host_copies:
            raise RunError("The trainer is asleep, and can only save. Call wake() first.")

    def to_host(self, tensors: Iterable[Tensor]) -> None:
        tensors = list(filter(on_accelerator, tensors))
        # Page-locked memory is several times faster to copy to. It cannot be swapped out, and torch rounds each
        # block of it up to a power of two, so it is used only where the host has plenty.
        needed = sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})
        pinned = any(tensor.is_cuda for tensor in tensors) and needed * _PINNED_MARGIN < host_memory_per_gpu()
        try:
            for tensor in tensors:
                storage = tensor.untyped_storage()
                if storage not in self._host_copies:
                    host = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=pinned).untyped_storage()
                    host.copy_(storage, non_blocking=pinned)
                    # Freeing before the copy ends is safe, because CUDA reuses memory in stream order.
                    storage.resize_(0)
                    self._host_copies[storage] = host
        finally:
            if pinned:
                torch.cuda.synchronize()
        # Otherwise torch's allocator would keep the freed memory for this process.
        torch.cuda.empty_cache()

    def discard(self, tensors: Iterable[Tensor]) -> None:
        """Free scratch tensors without a copy. They come back uninitialised."""
        for tensor in filter(on_accelerator, tensors):
            storage = tensor.untyped_storage()
            self._discarded.setdefault(storage, storage.nbytes())
            storage.resize_(0)

    def restore(self) -> None:
        """If the accelerator runs out of memory, the rest stays offloaded for another try."""
        for storage in list(self._discarded):
            storage.resize_(self._discarded[storage])
            del self._discarded[storage]
        for storage in list(self._host_copies):
            storage.resize_(self._host_copies[storage].nbytes())
            storage.copy_(self._host_copies[storage], non_blocking=True)
            del self._host_copies[storage]

    def is_host_copy(self) -> Callable[[Tensor], bool]:
        """A test for the tensors that `readable` now gives from the host. Nothing ever writes to them again."""
        addresses = {host.data_ptr() for host in self._host_copies.values()}
        return lambda tensor: tensor.is_cpu and tensor.untyped_storage().data_ptr() in addresses

    def readable(self, tensor: Tensor) -> Tensor:
        """The tensor, or its copy on the host while it is offloaded."""
        host = self._host_copies.get(tensor.untyped_storage())
        if host is None:
            return tensor
        return torch.empty(0, dtype=tensor.dtype).set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())
