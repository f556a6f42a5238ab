"""Versioned weight broadcast. The coordinator imports without torch; the rest loads on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from relax_dcs.client import Address
from relax_dcs.coordinator import Coordinator, Peer
from relax_dcs.errors import DcsError, SyncError

if TYPE_CHECKING:
    from relax_dcs.courier import Report
    from relax_dcs.default_group import join_process_group
    from relax_dcs.receiver import Receiver
    from relax_dcs.sender import BUCKET_BYTES, Sender

__all__ = [
    "BUCKET_BYTES",
    "Address",
    "Coordinator",
    "DcsError",
    "Peer",
    "Receiver",
    "Report",
    "Sender",
    "SyncError",
    "join_process_group",
]

_HOMES = {
    "BUCKET_BYTES": "sender",
    "Receiver": "receiver",
    "Report": "courier",
    "Sender": "sender",
    "join_process_group": "default_group",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
