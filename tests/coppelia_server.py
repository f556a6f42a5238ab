"""A stand-in for CoppeliaSim on a loopback port of its own: version 2 of its ZeroMQ remote API."""

import copy
import functools
import socket
import tempfile
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import cbor2
import zmq

from coppelia_model import API, CONSTANTS, RUNNING, Model, Refusal
from swarm_app.coppelia_scene import BuildConfig, build

WAIT, EXECUTED, REPEAT = "_*wait*_", "_*executed*_", "_*repeat*_"


@dataclass
class Client:
    stepping: int = 0
    may_reach: int = 0
    """The step up to which a stepping client lets the simulation run."""
    waits_past: int | None = None
    """The step at which its open sim.step began."""


class StandIn:
    """As in CoppeliaSim, a running simulation advances by itself unless a client is stepping it.

    `meddle(request)` may return a reply, as a map or as bytes, that replaces the server's own.
    """

    def __init__(self, model=None):
        self.model, self.clients, self.requests = model or Model(), {}, []
        self.meddle = lambda request: None
        self._dead, self._crash = threading.Event(), None
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.REP)
        self.port = self._socket.bind_to_random_port("tcp://127.0.0.1")
        self.endpoint = f"tcp://127.0.0.1:{self.port}"
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.die()
        self._thread.join()
        self._context.destroy(linger=0)
        if self._crash:
            raise self._crash

    def die(self):
        """Answers nothing more. The port stays ours, so that no client can reach a stranger."""
        self._dead.set()

    @property
    def held(self):
        return any(client.stepping and client.may_reach <= self.model.steps for client in self.clients.values())

    def _serve(self):
        try:
            while not self._dead.is_set():
                if self._socket.poll(10):
                    request = cbor2.loads(self._socket.recv())
                    self.requests.append(request.get("func"))
                    client = self._client(request)
                    reply = self.meddle(request) or self._answer(client, request)
                    if not self._dead.is_set():
                        self._socket.send(reply if isinstance(reply, bytes) else cbor2.dumps(reply))
                if self.model.state == RUNNING and not self.held:
                    self.model.advance()
        except Exception as error:
            self._crash = error

    def _client(self, request):
        assert request["argsL"] == len(request["args"])
        if request["uuid"] not in self.clients:
            assert (request["ver"], request["lang"]) == (2, "python")
            self.clients[request["uuid"]] = Client()
        return self.clients[request["uuid"]]

    def _answer(self, client, request):
        name, arguments, model = request["func"], request["args"], self.model
        assert (name == EXECUTED) == (client.waits_past is not None), f"{name} is out of turn"
        if (name, arguments) == ("sim.step", []):
            client.waits_past, client.may_reach = model.steps, model.steps + 1
            return {"func": WAIT, "args": []}
        if name == EXECUTED:
            if model.state == RUNNING and model.steps == client.waits_past:
                return {"func": WAIT, "args": []}
            client.waits_past = None
            return {"ret": []}
        try:
            result = self._call(client, name, arguments)
        except Refusal as error:
            return {"err": str(error).replace("\n", "_=NL=_").replace("\t", "_=TB=_")}
        return {"ret": [] if result is None else list(result) if isinstance(result, tuple) else [result]}

    def _call(self, client, name, arguments):
        match name, arguments:
            case "zmqRemoteApi.require", ["sim"]:
                return None
            case "zmqRemoteApi.info", ["sim"]:
                return {key: {"func": []} for key in API} | {key: {"const": CONSTANTS[key]} for key in CONSTANTS}
            case "sim.setStepping", [bool(enabled)]:
                level = client.stepping
                client.stepping, client.may_reach = max(0, level + (1 if enabled else -1)), self.model.steps
                return level
            case "sim.stopSimulation", []:
                for anyone in self.clients.values():
                    anyone.stepping = 0
        if not name.startswith("sim.") or name[4:] not in API:
            raise Refusal(f"No such function: {name}")
        return self.model.invoke(name[4:], arguments)


def transport_model(**settings):
    """A copy of the scene that the script builds with these settings."""
    return copy.deepcopy(_built(**settings))


@functools.cache
def _built(**settings):
    with StandIn() as server, tempfile.TemporaryDirectory() as folder:
        build(BuildConfig(save=Path(folder, "scene.ttt"), port=server.port, **settings))
    return server.model


@contextmanager
def unserved_port():
    """A port that is ours, and refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]
