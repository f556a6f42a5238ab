"""Allocates the KV cache's slots, and shares them between requests with a common prefix. It holds no tensors."""

from collections.abc import Iterable


class RadixCache:
    """A radix tree with a page size of 1. Each node is a reference-counted slot, and identifies a whole prefix.

    A path begins at a root, which is any negative number. Paths from different roots share nothing.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slots: dict[int, int] = {}
        """By parent and token, as one integer: the garbage collector would scan tuples."""
        self._keys: list[int] = []
        self._ref_counts: list[int] = []
        self._free_slots: list[int] = []

    @property
    def free(self) -> int:
        return self.capacity - len(self._slots)

    def match_prefix(self, root: int, tokens: Iterable[int]) -> int:
        """The length of the longest cached prefix of `tokens`."""
        count, parent = 0, root
        for token in tokens:
            if (parent := self._slots.get((parent << 64) + token, -1)) < 0:
                break
            count += 1
        return count

    def acquire(self, parent: int, token: int) -> int:
        """Take a reference to the slot of `token` under `parent`, and allocate the slot if it is new."""
        key = (parent << 64) + token
        slot = self._slots.get(key)
        if slot is None:
            if not self._free_slots:
                self._free_slots.append(len(self._keys))
                self._keys.append(key)
                self._ref_counts.append(0)
            self._slots[key] = slot = self._free_slots.pop()
            self._keys[slot] = key
        self._ref_counts[slot] += 1
        return slot

    def is_shared(self, slot: int) -> bool:
        return self._ref_counts[slot] > 1

    def release(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._ref_counts[slot] -= 1
            if not self._ref_counts[slot]:
                del self._slots[self._keys[slot]]
                self._free_slots.append(slot)
