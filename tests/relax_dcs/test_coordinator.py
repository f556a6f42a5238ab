import pickle
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from relax_dcs import Address, Coordinator, DcsError, Receiver, SyncError, join_process_group
from relax_dcs import client as client_module
from relax_dcs.client import Client
from relax_dcs.coordinator import MAX_BODY_BYTES
from relax_dcs.registry import Registry
from relax_dcs.rendezvous import Rendezvous


def test_coordinator_needs_a_token_beyond_loopback():
    with pytest.raises(ValueError, match="token"):
        Coordinator("0.0.0.0")


def test_coordinator_refuses_a_missing_or_wrong_token(new_cluster):
    address = new_cluster(token="sesame").address
    assert "sesame" not in repr(address)
    assert Client(pickle.loads(pickle.dumps(address)), 30).call("topology")["peers"] == []
    for token in (None, "barley"):
        with pytest.raises(DcsError, match="token is missing or wrong"):
            Client(Address(address.url, token), 30).call("topology")


def test_coordinator_refuses_bad_requests_and_goes_on(cluster):
    client = Client(cluster.address, 30)
    with closing(client.connect()) as connection:
        connection.request("POST", "/put", headers={"Content-Length": str(MAX_BODY_BYTES + 1)})
        assert connection.getresponse().status == 413
    with pytest.raises(DcsError, match="no such operation"):
        client.call("disconnect")
    with pytest.raises(DcsError, match="needs a name"):
        client.call("register", name="", role="receiver")
    assert cluster.names() == []


def test_client_refuses_a_reply_past_its_limit(cluster, monkeypatch):
    client = Client(cluster.address, 30)
    client.call("put", key="long", value="x" * 200)
    monkeypatch.setattr(client_module, "MAX_RESPONSE_BYTES", 100)
    with pytest.raises(DcsError, match="at most 100 bytes"):
        client.call("get", keys=["long"], wait=False)


def test_client_waits_for_a_coordinator_that_starts_later(new_cluster, monkeypatch):
    with Coordinator() as gone:
        url, started = gone.address.url, []

    def start_meanwhile(_):
        monkeypatch.undo()
        started.append(new_cluster(port=int(url.rpartition(":")[2])))

    monkeypatch.setattr(client_module, "time", SimpleNamespace(monotonic=time.monotonic, sleep=start_meanwhile))
    with Receiver(url, "early", print):
        assert started[0].names() == ["early"]


def test_coordinator_is_reached_without_the_environments_proxy(new_cluster, monkeypatch):
    cluster, proxy = new_cluster(), new_cluster(token="not this one")
    monkeypatch.setenv("http_proxy", proxy.address.url)
    monkeypatch.setenv("no_proxy", "")
    assert Client(cluster.address, 30).call("topology")["peers"] == []


def test_coordinator_shows_roles_and_versions(cluster):
    cluster.model("engine")
    cluster.sender().publish(4, [])
    engine, sender = cluster.coordinator.peers()
    assert (engine.name, engine.role, engine.version, engine.lost) == ("engine", "receiver", 4, None)
    assert sender.role == "sender"
    assert 0 <= engine.seconds_since_heartbeat < 30


def test_coordinator_tells_a_receiver_nothing_of_the_others():
    registry = Registry(heartbeat_timeout=0.04)
    first, *_, sender = [registry.register(name, "sender" if name == "s" else "receiver") for name in "abcs"]

    def heard(peer):
        return [each["name"] for each in registry.heartbeat(peer, None, -1, 0, 30)["topology"]["peers"]]

    assert (heard(first), heard(sender)) == (["s"], ["a", "b", "c", "s"])


def test_join_process_group_names_the_missing_ranks(cluster):
    with pytest.raises(SyncError, match=r"trainer rank 0, trainer rank 2 did not join .* within 0\.1 s"):
        join_process_group(cluster.address, "trainer", 1, 3, backend="gloo", timeout=0.1)


def test_rendezvous_gives_a_restarted_group_new_keys():
    rendezvous = Rendezvous()
    first, second = (rendezvous.join("trainer", 0, 1, ticket)["prefix"] for ticket in "ab")
    assert None not in (first, second)
    assert first != second
