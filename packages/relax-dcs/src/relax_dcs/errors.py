"""The errors of weight sync."""


class DcsError(RuntimeError):
    """Weight sync cannot go on. The message names the cause."""


class SyncError(DcsError):
    """The peers named in `peers` failed. All the others succeeded."""

    def __init__(self, message: str, peers: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.peers = peers


class RemovedError(DcsError):
    """The coordinator no longer knows this peer."""


class TransferError(DcsError):
    """One attempt to transfer a version failed. A retry may succeed."""


class ChangedError(TransferError):
    """Tensors that the sender reads in place no longer hold the version that was published."""


class RankError(DcsError):
    """One of the sender's own ranks failed, so no retry can succeed."""
