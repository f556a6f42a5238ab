"""Which cache slot holds which token. No tensors."""

from collections.abc import Iterable


class PrefixCache:
    """A trie with one slot a token, so that a slot stands for a whole prefix, positions included.

    A path begins at a root, which is any negative number. Paths from different roots share nothing.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slots: dict[tuple[int, int], int] = {}
        self._keys: list[tuple[int, int]] = []
        self._holders: list[int] = []
        self._vacant: list[int] = []

    @property
    def free(self) -> int:
        return self.capacity - len(self._slots)

    def count_cached(self, root: int, tokens: Iterable[int]) -> int:
        """How many of the leading tokens have a slot."""
        count, parent = 0, root
        for token in tokens:
            if (parent := self._slots.get((parent, token), -1)) < 0:
                break
            count += 1
        return count

    def hold(self, parent: int, token: int) -> int:
        """The slot of `token` after `parent`, which is taken now if no one holds it yet."""
        key = (parent, token)
        slot = self._slots.get(key)
        if slot is None:
            if not self._vacant:
                self._vacant.append(len(self._keys))
                self._keys.append(key)
                self._holders.append(0)
            self._slots[key] = slot = self._vacant.pop()
            self._keys[slot] = key
        self._holders[slot] += 1
        return slot

    def release(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._holders[slot] -= 1
            if not self._holders[slot]:
                del self._slots[self._keys[slot]]
                self._vacant.append(slot)
