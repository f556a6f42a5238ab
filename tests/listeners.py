"""What a test's own processes listen on."""

from contextlib import suppress
from ipaddress import ip_address

import psutil


def listeners(processes):
    """(process name, address, port) of each TCP socket that listens."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [(process.name(), *each.laddr) for each in process.net_connections() if each.status == "LISTEN"]
    return found


def beyond_loopback(processes):
    def is_loopback(host):
        address = ip_address(host)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    found = listeners(processes)
    assert found, "These processes listen on nothing, so they are not the ones meant."
    return [listener for listener in found if not is_loopback(listener[1])]
