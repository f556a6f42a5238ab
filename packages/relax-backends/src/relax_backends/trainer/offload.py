"""Tensors parked in host memory, so that another process can use the accelerator."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


def on_accelerator(tensor: Tensor) -> bool:
    return not tensor.is_cpu


class Offload:
    """Empties and refills the storage under each tensor. The tensors stay, so ties, views and FSDP's hold too.

    A parked tensor has no memory, and must be read through `readable` alone.
    """

    def __init__(self, *, pinned: bool = False) -> None:
        self._pinned = pinned
        self._parked: dict[UntypedStorage, UntypedStorage] = {}
        self._discarded: dict[UntypedStorage, int] = {}

    @property
    def active(self) -> bool:
        return bool(self._parked)

    def park(self, tensors: Iterable[Tensor]) -> None:
        try:
            for tensor in filter(on_accelerator, tensors):
                storage = tensor.untyped_storage()
                if storage not in self._parked:
                    host = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=self._pinned).untyped_storage()
                    host.copy_(storage, non_blocking=self._pinned)
                    # Memory is reused in the order of the stream, so not before the copy has read it.
                    storage.resize_(0)
                    self._parked[storage] = host
        finally:
            if self._pinned:
                torch.cuda.synchronize()
        # Until then torch keeps the freed memory for this process.
        torch.cuda.empty_cache()

    def discard(self, tensors: Iterable[Tensor]) -> None:
        """Free scratch tensors without a copy. They come back uninitialised."""
        for tensor in filter(on_accelerator, tensors):
            storage = tensor.untyped_storage()
            self._discarded.setdefault(storage, storage.nbytes())
            storage.resize_(0)

    def restore(self) -> None:
        """If the accelerator runs out of memory, the rest stays parked for another try."""
        for storage in list(self._discarded):
            storage.resize_(self._discarded[storage])
            del self._discarded[storage]
        for storage in list(self._parked):
            storage.resize_(self._parked[storage].nbytes())
            storage.copy_(self._parked[storage], non_blocking=self._pinned)
            del self._parked[storage]

    def readable(self, tensor: Tensor) -> Tensor:
        """The tensor, or its copy on the host while it is parked."""
        host = self._parked.get(tensor.untyped_storage())
        if host is None:
            return tensor
        return torch.empty(0, dtype=tensor.dtype).set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())
