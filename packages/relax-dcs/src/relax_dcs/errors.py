"""How a sync fails."""


class DcsError(RuntimeError):
    """Weight sync cannot go on. The message names the cause."""


class SyncError(DcsError):
    """The named peers did not do their part. All the others did."""

    def __init__(self, message: str, peers: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.peers = peers


class RemovedError(DcsError):
    """The coordinator no longer knows this peer."""


class TransferError(DcsError):
    """One attempt to move a version broke off. Another may succeed."""
