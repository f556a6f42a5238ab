import math
import os
import resource
import signal
import threading
import time
from collections.abc import Iterator

import numpy as np
import pytest
import zmq

from swarm_zmq import Codec, EndpointError, Event, EventKind, Handshake, PeerTimeout, ProtocolError, TrainerEnd

from .forms import END, FORMS, Form, pack
from .peers import TIMEOUT, is_free, let_time_pass

CLASSIC = Form()
SQUARE = [[0.0, 0.0], [1.0, 0.0], [1.0, 1.0], [0.0, 1.0]]
TRIANGLE = [[2.0, 0.5], [3.0, 0.5], [2.0, -1.5]]


@pytest.fixture
def end() -> Iterator[TrainerEnd]:
    with TrainerEnd([0], timeout=TIMEOUT) as end:
        yield end


def exchange(end: TrainerEnd, simulator: zmq.Socket, *frames: bytes) -> Event:
    simulator.send_multipart(frames)
    (event,) = end.receive()
    return event


def handshake_with(end: TrainerEnd, simulator: zmq.Socket, form: Form = CLASSIC) -> Event:
    event = exchange(end, simulator, form.handshake())
    assert simulator.recv_multipart() == [b"ok"]
    return event


def tick(end: TrainerEnd, simulator: zmq.Socket, form: Form = CLASSIC, number: int = 0) -> None:
    event = exchange(end, simulator, *form.state(tick=number))
    assert event.kind is EventKind.STATE
    assert {name: getattr(event.state, name).tolist() for name in form.fields()} == form.fields(number)
    end.reply(event.world, form.actions())
    assert simulator.recv_multipart() == [pack(form.actions())]


def send_counts(end: TrainerEnd, simulator: zmq.Socket, counts: list[int]) -> None:
    simulator.send(pack(counts, "I"))
    while not simulator.poll(0):
        assert end.receive(0.01) == []
    assert simulator.recv_multipart() == [b"ok"]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_trainer_end_serves_an_experiment(end, peers, form):
    """The prism forms here skip the outline, as one version of the simulator does."""
    simulator, (world,) = peers.simulator(end.ports[0]), end.worlds
    assert handshake_with(end, simulator, form) == Event(0, EventKind.HANDSHAKE)
    assert (world.handshake.robots, world.handshake.observation_size) == (form.robots, form.observed)
    for reached in (0, 1):
        for number in range(3):
            tick(end, simulator, form, number)
        event = exchange(end, simulator, *form.state(1, reached))
        assert (event.kind, event.state.reached_goal) == (EventKind.EPISODE_END, bool(reached))
        end.reply(0, form.actions())
        assert simulator.recv_multipart() == [b"ok"]
    assert not world.finished
    assert exchange(end, simulator, END) == Event(0, EventKind.EXPERIMENT_END)
    assert world.finished
    assert not simulator.poll(20)


@pytest.mark.parametrize(
    "outline",
    [[SQUARE, TRIANGLE], [SQUARE], [TRIANGLE] * 8, [TRIANGLE] * 9],
    ids=["two", "vertices-as-long-as-a-handshake", "counts-as-long-as-a-handshake", "counts-as-long-as-its-handshake"],
)
def test_trainer_end_takes_the_outline(end, peers, outline):
    form, simulator = Form(prisms=len(outline)), peers.simulator(end.ports[0])
    handshake_with(end, simulator, form)
    send_counts(end, simulator, [len(polygon) for polygon in outline])
    assert exchange(end, simulator, b"".join(map(pack, outline))) == Event(0, EventKind.OUTLINE)
    assert simulator.recv_multipart() == [b"ok"]
    assert [polygon.tolist() for polygon in end.worlds[0].outline] == outline
    tick(end, simulator, form)


def test_trainer_end_states_are_views_of_zeromqs_buffers_and_outlive_it(end, peers):
    simulator, states = peers.simulator(end.ports[0]), []
    handshake_with(end, simulator)
    for number in range(50):
        states.append(exchange(end, simulator, *CLASSIC.state(tick=number)).state)
        end.reply(0, CLASSIC.actions())
        simulator.recv()
    end.close()
    for number, state in enumerate(states):
        for name, values in CLASSIC.fields(number).items():
            array = getattr(state, name)
            assert isinstance(array.base, zmq.Frame)
            assert np.shares_memory(array, np.frombuffer(array.base, np.uint8))
            assert array.tolist() == values


def test_trainer_end_episode_may_end_on_its_first_tick(end, peers):
    simulator = peers.simulator(end.ports[0])
    handshake_with(end, simulator)
    for _ in range(2):
        assert exchange(end, simulator, *CLASSIC.state(1, 1)).kind is EventKind.EPISODE_END
        end.reply(0)
        assert simulator.recv_multipart() == [b"ok"]
    tick(end, simulator)


@pytest.mark.parametrize("ticks", [0, 1])
def test_trainer_end_experiment_may_end_at_any_point(end, peers, monkeypatch, ticks):
    form, simulator = Form(prisms=2), peers.simulator(end.ports[0])
    handshake_with(end, simulator, form)
    for _ in range(ticks):
        tick(end, simulator, form)
    assert exchange(end, simulator, END).kind is EventKind.EXPERIMENT_END
    let_time_pass(monkeypatch, 2 * TIMEOUT)
    assert end.receive(0) == []
    assert not is_free(end.ports[0])
    end.close()
    assert is_free(end.ports[0])


def test_trainer_end_last_reply_survives_an_immediate_close(end, peers):
    simulator = peers.simulator(end.ports[0])
    handshake_with(end, simulator)
    exchange(end, simulator, *CLASSIC.state(1))
    end.reply(0)
    end.close()
    assert simulator.recv() == b"ok"


def test_trainer_end_with_nobody_there_names_every_endpoint():
    end = TrainerEnd([0, 0], timeout=0.05)
    first, second = endpoints = tuple(f"tcp://127.0.0.1:{port}" for port in end.ports)
    with pytest.raises(PeerTimeout, match=rf"no word from the simulator at {first}, {second} for 0\.05 s") as silence:
        end.receive(math.inf)
    assert silence.value.endpoints == endpoints
    assert all(map(is_free, end.ports))
    with pytest.raises(RuntimeError, match="is closed"):
        end.receive()


@pytest.mark.parametrize("ports", [[0], [0, 0]])
@pytest.mark.parametrize("wait", [-1, 0, 0.002, 0.05])
def test_trainer_end_waits_as_long_as_it_is_asked_to(ports, wait):
    with TrainerEnd(ports, timeout=2 * TIMEOUT) as end:
        start = time.monotonic()
        assert end.receive(wait) == []
        assert wait <= time.monotonic() - start < TIMEOUT


@pytest.mark.parametrize("ports", [[0], [0, 0]])
def test_trainer_end_wakes_for_a_late_message(peers, ports):
    with TrainerEnd(ports, timeout=2 * TIMEOUT) as end:
        timer = threading.Timer(0.05, peers.simulator(end.ports[0]).send, [CLASSIC.handshake()])
        timer.start()
        start = time.monotonic()
        assert end.receive() == [Event(0, EventKind.HANDSHAKE)]
        assert time.monotonic() - start < TIMEOUT
        timer.join()


def test_trainer_end_timeout_runs_from_the_last_reply(end, peers, monkeypatch):
    simulator = peers.simulator(end.ports[0])
    handshake_with(end, simulator)
    for _ in range(2):
        tick(end, simulator)
        let_time_pass(monkeypatch, 0.6 * TIMEOUT)
        assert end.receive(0) == []
    let_time_pass(monkeypatch, 0.4 * TIMEOUT)
    with pytest.raises(PeerTimeout):
        end.receive(0)


def test_trainer_end_times_out_when_the_simulator_dies_mid_step(end, peers, monkeypatch):
    simulator = peers.simulator(end.ports[0])
    handshake_with(end, simulator)
    exchange(end, simulator, *CLASSIC.state())
    simulator.close()
    end.reply(0, CLASSIC.actions())
    assert end.receive(0.01) == []
    let_time_pass(monkeypatch, TIMEOUT)
    with pytest.raises(PeerTimeout, match=end.worlds[0].endpoint):
        end.receive(0)
    assert is_free(end.ports[0])


def test_trainer_end_does_not_blame_its_own_pauses_on_a_simulator(end, peers, monkeypatch):
    simulator = peers.simulator(end.ports[0])
    handshake_with(end, simulator)
    exchange(end, simulator, *CLASSIC.state())
    let_time_pass(monkeypatch, 2 * TIMEOUT)
    assert end.receive(0) == []
    end.reply(0, CLASSIC.actions())
    assert end.receive(0) == []

    simulator.recv()
    simulator.send_multipart(CLASSIC.state())
    assert end._sockets._sockets[0].poll(TIMEOUT * 1000)
    let_time_pass(monkeypatch, 2 * TIMEOUT)
    assert [event.kind for event in end.receive(0)] == [EventKind.STATE]


def test_trainer_end_worlds_do_not_stall_each_other(peers, monkeypatch):
    with TrainerEnd([0] * 4, timeout=TIMEOUT) as end:
        dead, unanswered, busy = (peers.simulator(port) for port in end.ports[1:])
        khepera = Form(robots=2, observed=15)
        assert [
            handshake_with(end, dead).world,
            handshake_with(end, unanswered).world,
            handshake_with(end, busy, khepera).world,
        ] == [1, 2, 3]
        dead.close()
        exchange(end, unanswered, *CLASSIC.state())
        let_time_pass(monkeypatch, TIMEOUT / 2)
        for number in range(100):
            tick(end, busy, khepera, number)

        # A world that is never silent does not hide those that are.
        let_time_pass(monkeypatch, TIMEOUT / 2)
        busy.send_multipart(khepera.state())
        assert end._sockets._sockets[3].poll(TIMEOUT * 1000)
        event, *silences = end.receive()
        assert (event.world, silences) == (3, [Event(0, EventKind.SILENCE), Event(1, EventKind.SILENCE)])
        assert [world.silent for world in end.worlds] == [True, True, False, False]
        end.reply(3, khepera.actions())
        assert busy.recv() == pack(khepera.actions())


@pytest.fixture
def one_of_two_silent(peers, monkeypatch) -> Iterator[tuple[TrainerEnd, zmq.Socket, zmq.Socket]]:
    with TrainerEnd([0, 0], timeout=TIMEOUT) as end:
        silent, running = map(peers.simulator, end.ports)
        handshake_with(end, silent)
        handshake_with(end, running)
        exchange(end, running, *CLASSIC.state())
        let_time_pass(monkeypatch, TIMEOUT)
        assert end.receive() == [Event(0, EventKind.SILENCE)]
        end.reply(1, CLASSIC.actions())
        running.recv()
        yield end, silent, running


@pytest.mark.parametrize("restarts", [False, True])
def test_trainer_end_takes_a_silent_world_back(one_of_two_silent, peers, restarts):
    end, simulator, running = one_of_two_silent
    if restarts:
        simulator = peers.simulator(end.ports[0])
        assert handshake_with(end, simulator).kind is EventKind.RESTART
    tick(end, simulator)
    assert not end.worlds[0].silent
    exchange(end, running, END)
    exchange(end, simulator, END)
    assert end.receive(0) == []


@pytest.mark.parametrize("fate", ["finishes", "falls silent"])
def test_trainer_end_times_out_when_no_world_is_left_running(one_of_two_silent, monkeypatch, fate):
    end, _, running = one_of_two_silent
    if fate == "finishes":
        assert exchange(end, running, END) == Event(1, EventKind.EXPERIMENT_END)
    else:
        let_time_pass(monkeypatch, TIMEOUT)
    with pytest.raises(PeerTimeout) as silence:
        end.receive()
    assert silence.value.endpoints == tuple(world.endpoint for world in end.worlds[: 1 if fate == "finishes" else 2])
    assert all(map(is_free, end.ports))


def test_trainer_end_wait_gives_way_to_ctrl_c(end):
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))

    def wait() -> None:
        timer.start()
        while True:
            end.receive(0.2)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), end:
            wait()
    finally:
        timer.join()
        signal.signal(signal.SIGINT, previous)
    assert is_free(end.ports[0])


@pytest.mark.parametrize("identity", [b"", b"fixed"])
@pytest.mark.parametrize("moment", ["handshake", "counts", "reply owed", "replied", "ack owed", "finished"])
def test_trainer_end_hears_a_restart_at_any_moment(end, peers, moment, identity):
    form, first = Form(prisms=1), peers.simulator(end.ports[0], identity=identity)
    handshake_with(end, first, form)
    match moment:
        case "counts":
            send_counts(end, first, [4])
        case "reply owed" | "ack owed":
            exchange(end, first, *form.state(done=moment == "ack owed"))
        case "replied":
            tick(end, first, form)
        case "finished":
            exchange(end, first, END)
    first.close()

    second = peers.simulator(end.ports[0], identity=identity)
    assert handshake_with(end, second, form) == Event(0, EventKind.RESTART)
    assert not end.worlds[0].awaits_reply
    assert not end.worlds[0].finished
    with pytest.raises(RuntimeError, match="awaits no reply"):
        end.reply(0, form.actions())
    tick(end, second, form)


def test_trainer_end_tells_a_restart_from_counts_of_the_same_length(end, peers):
    form = Form(prisms=9)
    handshake_with(end, peers.simulator(end.ports[0]), form)
    assert handshake_with(end, peers.simulator(end.ports[0]), form).kind is EventKind.RESTART


@pytest.mark.parametrize("leftover", [CLASSIC.state(tick=7), [END]], ids=["state", "end"])
def test_trainer_end_ignores_a_simulator_that_was_replaced(end, peers, caplog, leftover):
    first, second = peers.simulator(end.ports[0]), peers.simulator(end.ports[0])
    handshake_with(end, first)
    handshake_with(end, second)
    first.send_multipart(leftover)
    while "ignored a message" not in caplog.text:
        assert end.receive(0.01) == []
    tick(end, second)


@pytest.mark.parametrize(
    ("form", "change"),
    [
        (Form(robots=6), "robots 6, expected 4"),
        (Form(observed=15), "observation_size 15, expected 31"),
        (Form(obstacles=2), "obstacles 2, expected 0"),
        (Form(gate=1), "gate True, expected False"),
        (Form(prisms=0), "prisms 0, expected None"),
    ],
)
def test_trainer_end_refuses_a_restart_with_other_sizes(end, peers, form, change):
    handshake_with(end, peers.simulator(end.ports[0]))
    second = peers.simulator(end.ports[0])
    with pytest.raises(ProtocolError, match=f"{end.worlds[0].endpoint}: .* restart has other sizes: {change}"):
        exchange(end, second, form.handshake())
    assert not second.poll(20)
    assert is_free(end.ports[0])


PRISM = Form(prisms=2)


@pytest.mark.parametrize(
    ("messages", "error"),
    [
        ([CLASSIC.state()], "handshake frame of 32 or 36 bytes is missing: the first message has 7 frames"),
        ([[b""]], "handshake frame has 0 bytes"),
        ([[Form(robots=10**6).handshake()]], "robots as 1e"),
        ([[CLASSIC.handshake()], CLASSIC.state()[:1]], "observations frame of 496 bytes .* is missing"),
        ([[CLASSIC.handshake()], Form(observed=15).state()], "observations frame has 240 bytes, expected 496"),
        ([[CLASSIC.handshake()], PRISM.state()], "payload frame has 36 bytes, expected 28"),
        ([[CLASSIC.handshake()], [END, bytes(2**21), *CLASSIC.state()[2:]]], "observations frame has 2097152 bytes"),
        ([[CLASSIC.handshake()], [b"\x01\x01"]], "2 bytes, expected .*3 bytes"),
        ([[PRISM.handshake()], [bytes(12)]], "vertex counts frame has 12 bytes, expected 8"),
        ([[PRISM.handshake()], [pack([4, -1], "i")]], "vertex counts frame .* holds 4294967295"),
        ([[PRISM.handshake()], [pack([65_536, 1], "I")]], "65537 vertices, expected at most 65536"),
        ([[PRISM.handshake()], [pack([3, 3], "I")], [bytes(40)]], "vertices frame has 40 bytes, expected 48"),
        ([[PRISM.handshake()], [pack([3, 3], "I")], [bytes(32)]], "vertices frame has 32 bytes, expected 48"),
        ([[PRISM.handshake()], [pack([3, 3], "I")], [b"\xff" * 48]], "vertices frame of 48 bytes .* holds nan"),
        ([[PRISM.handshake()], [pack([3, 3], "I")], PRISM.state()], "vertices frame of 48 bytes .* is missing"),
        ([[CLASSIC.handshake()], CLASSIC.state(), CLASSIC.state()], "state came before the last one was answered"),
        ([[CLASSIC.handshake()], [END], CLASSIC.state()], "state came after the experiment's end"),
    ],
)
def test_trainer_end_names_a_bad_message_and_frees_the_port(end, peers, messages, error):
    simulator = peers.simulator(end.ports[0], zmq.DEALER)
    for frames in messages:
        simulator.send_multipart([b"", *frames])
    with pytest.raises(ProtocolError, match=f"^the simulator at {end.worlds[0].endpoint}: .*{error}"):
        [end.receive() for _ in messages]
    assert is_free(end.ports[0])


def test_trainer_end_refuses_a_message_without_its_envelope(end, peers):
    with pytest.raises(ProtocolError, match="REQ socket"):
        exchange(end, peers.simulator(end.ports[0], zmq.DEALER), CLASSIC.handshake())


def test_trainer_end_takes_the_largest_state(end, peers):
    handshake = Handshake(robots=1024, observation_size=256, obstacles=1024)
    codec, simulator = Codec(handshake), peers.simulator(end.ports[0])
    exchange(end, simulator, handshake.encode())
    simulator.recv()
    assert exchange(end, simulator, *codec.encode_state(codec.blank_state())).state.observations.nbytes == 2**20


def test_trainer_end_hangs_up_on_a_frame_past_the_limit(end, peers):
    simulator = peers.simulator(end.ports[0])
    handshake_with(end, simulator)
    with simulator.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        simulator.send(bytes(2**24 + 1))
        assert monitor.poll(TIMEOUT * 1000)
        simulator.disable_monitor()
    assert end.receive(0.01) == []
    assert handshake_with(end, peers.simulator(end.ports[0])).kind is EventKind.RESTART


@pytest.mark.parametrize(
    ("frames", "said"),
    [
        ([b""] * 63, "the state has 63 frames"),
        ([b""] * 64, "more than 64 frames"),
        ([b""] * 10_000, "more than 64 frames"),
        ([bytes(2**24)], "has 16777216 bytes"),
    ],
    ids=["most frames", "one more", "far more", "largest frame"],
)
def test_trainer_end_refuses_a_message_at_and_past_the_limits(end, peers, frames, said):
    """The count includes the empty frame that a REQ socket puts first."""
    simulator = peers.simulator(end.ports[0])
    handshake_with(end, simulator)
    with pytest.raises(ProtocolError, match=said):
        exchange(end, simulator, *frames)


def test_trainer_end_keeps_a_world_waiting_when_its_actions_are_refused(end, peers):
    simulator = peers.simulator(end.ports[0])
    handshake_with(end, simulator)
    exchange(end, simulator, *CLASSIC.state())
    with pytest.raises(ProtocolError, match=r"actions frame .* holds nan"):
        end.reply(0, np.full((4, 3), np.nan))
    end.reply(0, CLASSIC.actions())
    assert simulator.recv() == pack(CLASSIC.actions())


def test_trainer_end_names_a_port_in_use_and_frees_its_others(end):
    with TrainerEnd([0]) as other:
        (spare,) = other.ports
    with pytest.raises(EndpointError, match=f"cannot listen on {end.worlds[0].endpoint}: the port is in use"):
        TrainerEnd([spare, end.ports[0]])
    assert is_free(spare)


@pytest.mark.parametrize(("host", "bound"), [("localhost", "127.0.0.1"), ("127.0.0.2", "127.0.0.2")])
def test_trainer_end_listens_where_it_is_told(peers, host, bound):
    with TrainerEnd([0], host=host, timeout=TIMEOUT) as end:
        assert end.worlds[0].endpoint == f"tcp://{bound}:{end.ports[0]}"
        handshake_with(end, peers.simulator(end.ports[0], host=bound))


@pytest.mark.parametrize(
    ("ports", "host", "message"),
    [
        ([], "127.0.0.1", "0 ports were given"),
        ([0] * 513, "127.0.0.1", "513 ports were given, expected 1 to 512"),
        ([65536], "127.0.0.1", "port 65536 is not between"),
        ([0], "no such host", "cannot listen on tcp://no such host:0"),
    ],
)
def test_trainer_end_refuses_a_bad_address(ports, host, message):
    with pytest.raises(EndpointError, match=message):
        TrainerEnd(ports, host=host)


def test_trainer_end_refuses_more_ports_than_it_may_open_files_for():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1000, limits[1]))
    try:
        with pytest.raises(EndpointError, match="400 ports need 1216 more open files"):
            TrainerEnd([0] * 400)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_trainer_end_refuses_a_port_given_twice(vacant_port):
    with pytest.raises(EndpointError, match=f"port {vacant_port} is given twice"):
        TrainerEnd([vacant_port, vacant_port])


@pytest.mark.parametrize("timeout", [0, -1, math.inf, math.nan])
def test_trainer_end_refuses_a_timeout_that_bounds_nothing(timeout):
    with pytest.raises(ValueError, match="timeout must be a positive number"):
        TrainerEnd([0], timeout=timeout)
