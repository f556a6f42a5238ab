import socket
from collections.abc import Iterator

import pytest
import zmq

from .peers import Peers


@pytest.fixture
def peers() -> Iterator[Peers]:
    context = zmq.Context()
    yield Peers(context)
    context.destroy(linger=0)


@pytest.fixture
def vacant_port() -> Iterator[int]:
    """Held, so that no other process takes it, but with nobody listening."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
