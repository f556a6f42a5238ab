"""CoppeliaSim's official client against a mock server."""

import gc
import itertools
import math
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from coppelia_model import CONSTANTS, PAUSED, RUNNING, STOPPED, turned
from coppelia_server import EXECUTED, REPEAT, WAIT, StandIn, transport_model, unserved_port
from swarm_zmq import CoppeliaConnection, CoppeliaError, Scene, SceneError, SceneNames

AHEAD = np.full((4, 2), 2.0)


@pytest.fixture
def server():
    with StandIn(transport_model()) as server:
        yield server


@pytest.fixture
def connection(server):
    with closing(CoppeliaConnection("127.0.0.1", server.port, timeout=60)) as connection:
        yield connection


@pytest.fixture
def no_grace(monkeypatch):
    """A stop interrupts a call at once, instead of after a second."""
    monkeypatch.setattr("swarm_zmq.coppeliasim.connection._GRACE_SECONDS", 0.0)


def open_scene(connection, names=None, robots=4):
    return Scene(connection, SceneNames(**names or {}), robots=robots, sensors=24, tick=0.1)


def test_connection_follows_repeats_and_waits(server, connection):
    turn = itertools.count()
    server.meddle = lambda request: {"func": REPEAT, "args": []} if next(turn) % 3 != 2 else None
    assert connection.call("sim.getSimulationTimeStep") == 0.1
    assert connection.call("sim.step") is None
    assert server.requests == ["sim.getSimulationTimeStep"] * 3 + ["sim.step"] * 3 + [EXECUTED] * 3


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (["sim.fly"], "No such function"),
        (["sim.getObjectType", 9999], "does not exist"),
        (["sim.getObjectType"], "number of arguments"),
        (["sim.getObjectType", "/Goal"], "not correct"),
    ],
)
def test_connection_reports_a_refusal_and_goes_on(server, connection, call, reason):
    with pytest.raises(CoppeliaError, match=f"{server.endpoint} refused {call[0]}: .*{reason}"):
        connection.call(*call)
    assert connection.call("sim.getSimulationState") == STOPPED


@pytest.mark.parametrize("reply", [b"\xff\x00", b"\x01", {"success": False, "error": "version 1"}])
def test_connection_names_a_peer_that_is_not_coppeliasim(server, connection, reply):
    server.meddle = lambda request: reply
    with pytest.raises(CoppeliaError, match=f"{server.endpoint} answered sim.step, but not as CoppeliaSim does"):
        connection.call("sim.step")


def test_connection_takes_an_answer_within_the_limit_and_refuses_a_larger(server, connection):
    server.meddle = lambda request: {"ret": [bytes(2**22 - 100)]}
    assert len(connection.call("sim.step")) == 2**22 - 100
    server.meddle = lambda request: bytes(2**22 + 1)
    with pytest.raises(CoppeliaError, match=f"{server.endpoint} answered with 4194305 bytes, and the limit is"):
        connection.call("sim.step")


def test_connection_hangs_up_on_an_answer_too_large_to_read(peers):
    server, port = peers.trainer()
    with closing(CoppeliaConnection("127.0.0.1", port, timeout=60)) as connection, ThreadPoolExecutor() as thread:
        call = thread.submit(connection.call, "sim.step")
        server.recv()
        server.send(bytes(2**24 + 1))
        connection.should_stop = lambda: True
        assert isinstance(call.exception(), InterruptedError)  # Had it been read, a CoppeliaError would give its size.


def test_connection_refuses_an_answer_of_several_frames(peers):
    server, port = peers.trainer()
    with closing(CoppeliaConnection("127.0.0.1", port, timeout=60)) as connection, ThreadPoolExecutor() as thread:
        call = thread.submit(connection.call, "sim.step")
        server.send_multipart([*server.recv_multipart(), b""])
        with pytest.raises(CoppeliaError, match="several frames"):
            call.result()


def test_connection_leaves_the_main_program_alone(server, monkeypatch):
    program, called = sys.modules["__main__"], []
    monkeypatch.setattr(program, "require", "the user's", raising=False)
    monkeypatch.setattr(program, "on_click", lambda: called.append(True), raising=False)
    replies = iter([{"func": "on_click", "args": []}, {"ret": [7]}])
    server.meddle = lambda request: next(replies)
    with closing(CoppeliaConnection("127.0.0.1", server.port, timeout=60)) as connection:
        assert connection.call("sim.getSimulationTime") == 7
    assert (server.requests[-1], called, program.require) == (EXECUTED, [], "the user's")


def test_connection_times_out_with_nobody_there_and_can_be_dropped():
    with unserved_port() as port:
        connection = CoppeliaConnection("127.0.0.1", port, timeout=0.2)
        for _ in range(2):
            with pytest.raises(TimeoutError, match=f"tcp://127.0.0.1:{port} did not answer sim.step within 0.2 s"):
                connection.call("sim.step")
        del connection
        gc.collect()  # The client's own destructor would wait for ever here.


@pytest.mark.parametrize("answer", [WAIT, REPEAT])
def test_connection_times_out_when_put_off_for_ever(server, connection, answer):
    server.meddle, connection.timeout = lambda request: {"func": answer, "args": []}, 0.3
    with pytest.raises(TimeoutError, match=server.endpoint):
        connection.call("sim.step")


def test_connection_stops_waiting_when_told(no_grace):
    with unserved_port() as port, pytest.raises(InterruptedError):
        CoppeliaConnection("127.0.0.1", port, timeout=10**6, should_stop=lambda: True).call("sim.step")


def test_connection_without_the_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "coppeliasim_zmqremoteapi_client", None)
    with unserved_port() as port, pytest.raises(ModuleNotFoundError, match=r"pip install .*swarm-zmq\[coppeliasim\]"):
        CoppeliaConnection("127.0.0.1", port, timeout=1)


def test_package_imports_without_the_client():
    absent = "import sys; sys.modules.update(coppeliasim_zmqremoteapi_client=None, cbor2=None)"
    subprocess.run([sys.executable, "-c", f"{absent}; from swarm_zmq import *"], check=True)


@pytest.mark.parametrize(("time_step", "steps"), [(0.1, 1), (0.05, 2), (0.02, 5)])
def test_scene_advances_one_tick_when_told_and_not_otherwise(server, connection, time_step, steps):
    server.model.properties["timeStep"] = time_step
    scene = open_scene(connection)
    for _ in range(2):  # The stop before a second episode switches stepping off.
        scene.restart((-7, 1, 0.5))
        began, asked = server.model.time, len(server.requests)
        for _ in range(3):
            scene.tick(AHEAD)
            time.sleep(0.03)
        assert server.model.time - began == pytest.approx(0.3)
        assert len(server.requests) - asked == 3 * (2 + 2 * steps)


@pytest.mark.parametrize("time_step", [0.03, 0.25])
def test_scene_refuses_a_time_step_that_does_not_divide_the_tick(server, connection, time_step):
    server.model.properties["timeStep"] = time_step
    with pytest.raises(SceneError, match=f"time step of {time_step} s"):
        open_scene(connection)


@pytest.mark.parametrize("flipped", [False, True])
def test_scene_drives_ahead_whichever_way_a_motor_points(server, connection, flipped):
    if flipped:
        motor = server.model["/Robot1/RightMotor"]
        motor.frame = turned(motor.frame, math.pi)
    scene = open_scene(connection)
    start = scene.restart((-7, 1, 0.5))
    assert start.payload == pytest.approx([-7, 1, 0.5])
    speeds = np.zeros((4, 2))
    speeds[1], speeds[2] = (2, 2), (-1, 1)
    after = scene.tick(speeds)
    # Wheels of 0.03 m, 0.14 m apart. Robot 1 faces the centre, and supplies a quarter of the mean velocity.
    assert (after.robots - start.robots)[:, 2] == pytest.approx([0, 0, 0.1 * 0.06 / 0.14, 0], abs=1e-9)
    inwards = np.array([math.sin(0.5), -math.cos(0.5)])
    assert (after.payload - start.payload)[:2] == pytest.approx(0.1 * 0.06 / 4 * inwards)


@pytest.mark.parametrize("event", ["paused", "released"])
def test_scene_notices_lost_lockstep(server, connection, event):
    scene = open_scene(connection)
    scene.restart((-7, 0, 0))
    if event == "paused":
        server.model.state = PAUSED
    for client in server.clients.values():
        client.stepping = 0
    with pytest.raises(CoppeliaError, match=f"{server.endpoint} left lockstep"):
        scene.tick(AHEAD)


def test_scene_refuses_numbers_that_are_not_finite(server, connection):
    scene = open_scene(connection)
    scene.restart((-7, 0, 0))
    with pytest.raises(ValueError, match="finite numbers of shape"):
        scene.tick(AHEAD * math.nan)
    server.model["/Payload"].local[0, 3] = math.nan
    with pytest.raises(CoppeliaError, match="not finite"):
        scene.tick(AHEAD)


@pytest.mark.parametrize("results", [[], [[0.2, 1.0]]])
def test_scene_refuses_a_reading_of_the_wrong_size(server, connection, results):
    scene = open_scene(connection)
    server.meddle = lambda request: {"ret": results} if request["args"][:1] == ["observe"] else None
    with pytest.raises(CoppeliaError, match="not 112 numbers"):
        scene.restart((-7, 0, 0))


def test_scene_times_out_on_a_simulation_that_never_stops(server, connection):
    scene = open_scene(connection)
    server.meddle = lambda request: {"ret": [RUNNING]} if request["func"] == "sim.getSimulationState" else None
    connection.timeout = 0.5
    with pytest.raises(TimeoutError, match=server.endpoint):
        scene.restart((-7, 0, 0))


@pytest.mark.parametrize("history", ["plain", "a call timed out", "after a killed trainer"])
def test_scene_is_left_as_it_was_found(server, connection, history):
    if history == "after a killed trainer":
        with closing(CoppeliaConnection("127.0.0.1", server.port, timeout=60)) as killed:
            open_scene(killed).restart(server.model["/Payload"].pose)
    scene = open_scene(connection)
    scene.restart((-6, 2, 1))
    scene.tick(AHEAD * [1, -1])
    if history == "a call timed out":
        server.meddle, connection.timeout = lambda request: {"func": REPEAT, "args": []}, 0.2
        with pytest.raises(TimeoutError):
            scene.tick(AHEAD)
        server.meddle, connection.timeout = lambda request: None, 60
    scene.close()
    assert server.model.state == STOPPED
    assert not any(client.stepping for client in server.clients.values())
    for found, built in zip(server.model.objects.values(), transport_model().objects.values(), strict=True):
        assert np.allclose(found.frame, built.frame), found.alias


@pytest.mark.parametrize(
    ("names", "robots", "message"),
    [
        ({"payload": "/Box"}, 4, "payload: .* has no /Box"),
        ({"sensor": "/Eye#"}, 4, "sensor: .* has no /Robot0/Eye0"),
        ({}, 5, "robot: .* has no /Robot4"),
        ({}, 3, "robot: .* has /Robot3, but the task has 3"),
        ({"goal": "/Payload"}, 4, "goal: /Payload .* already in use as a payload"),
        ({"left_motor": "/Wheel"}, 4, "left_motor: /Robot0/Wheel .* is not a joint"),
        ({"left_motor": "/RightMotor", "right_motor": "/LeftMotor"}, 4, "left_motor: .* no axle on that side"),
    ],
)
def test_scene_names_the_key_and_the_path_at_fault(connection, names, robots, message):
    with pytest.raises(SceneError, match=message):
        open_scene(connection, names, robots)


def test_scene_refuses_a_motor_that_would_ignore_its_speeds(server, connection):
    server.model["/Robot3/RightMotor"].details["dynCtrlMode"] = CONSTANTS["jointdynctrl_free"]
    with pytest.raises(SceneError, match=r"right_motor: /Robot3/RightMotor .* control mode to Velocity"):
        open_scene(connection)


def test_scene_refuses_sensors_out_of_order(server, connection):
    third, fourth = server.model["/Robot2/Sensor3"], server.model["/Robot2/Sensor4"]
    third.alias, fourth.alias = fourth.alias, third.alias
    with pytest.raises(SceneError, match=r"sensor: /Robot2/Sensor3 .* looks 67\.5 degrees .* not 52\.5"):
        open_scene(connection)
