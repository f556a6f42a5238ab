import math

import numpy as np
import pytest
import zmq

from swarm_zmq import Handshake, PeerTimeout, ProtocolError, Reply, SimulatorEnd, State, TrainerEnd

from .forms import END, FORMS, Form, pack
from .peers import TIMEOUT, let_time_pass

CLASSIC = Form()


def connect(ports: list[int], form: Form = CLASSIC, timeout: float = TIMEOUT, **options) -> SimulatorEnd:
    return SimulatorEnd(ports, Handshake.decode(form.handshake()), timeout=timeout, **options)


def next_message(end: SimulatorEnd, trainer: zmq.Socket) -> list[bytes]:
    while not trainer.poll(0):
        assert end.receive(0.01) == []
    return trainer.recv_multipart()


def acknowledge(end: SimulatorEnd, trainer: zmq.Socket) -> list[bytes]:
    message = next_message(end, trainer)
    trainer.send(b"ok")
    return message


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_simulator_end_bytes(peers, form):
    trainer, port = peers.trainer()
    with connect([port], form) as end:
        end.send(0, State(**form.fields()))
        assert acknowledge(end, trainer) == [form.handshake()]
        assert next_message(end, trainer) == form.state()
        trainer.send(pack(form.actions()))
        (reply,) = end.receive()
        assert (reply.world, reply.actions.tolist()) == (0, form.actions())

        end.send(0, State(**form.fields(1), episode_done=True, reached_goal=True))
        assert acknowledge(end, trainer) == form.state(1, 1, tick=1)
        assert end.receive() == [Reply(0, None)]
        end.finish(0)
    assert trainer.recv_multipart() == [END]


def test_simulator_end_outline_bytes(peers):
    outline = [[[0, 0], [1, 0], [1, 1], [0, 1]], np.array([[2, 0.5], [3, 0.5], [2, -1.5]])]
    form, (trainer, port) = Form(prisms=2), peers.trainer()
    with connect([port], form, outline=outline) as end:
        end.finish(0)
        assert acknowledge(end, trainer) == [form.handshake()]
        assert acknowledge(end, trainer) == [b"\x04\0\0\0\x03\0\0\0"]
        assert acknowledge(end, trainer) == [pack([0, 0, 1, 0, 1, 1, 0, 1, 2, 0.5, 3, 0.5, 2, -1.5])]
        assert next_message(end, trainer) == [END]


@pytest.mark.parametrize(
    ("prisms", "outline", "frame"),
    [
        (None, [np.zeros((3, 2))], "vertex counts"),
        (2, [np.zeros((3, 2))], "vertex counts"),
        (1, [np.zeros((3, 3))], "vertices"),
        (1, [[[0, 0], [1]]], "vertices"),
    ],
)
def test_simulator_end_refuses_an_outline_that_does_not_fit(peers, prisms, outline, frame):
    with pytest.raises(ProtocolError, match=f"the {frame} frame was given"):
        connect([peers.trainer()[1]], Form(prisms=prisms), outline=outline)


def test_simulator_end_sends_a_state_as_it_was_when_given(peers):
    trainer, port = peers.trainer()
    with connect([port]) as end:
        end.send(0, state := end.blank_state())
        state.observations[:] = 1
        acknowledge(end, trainer)
        assert next_message(end, trainer)[1] == bytes(496)


def test_simulator_end_worlds_do_not_stall_each_other():
    with TrainerEnd([0] * 3, timeout=TIMEOUT) as trainer, connect(trainer.ports) as end:
        state, ticks = end.blank_state(), [0, 0, 0]
        for world in range(3):
            state.rewards[:] = world
            end.send(world, state)
        while min(ticks[1:]) < 50:
            for event in trainer.receive(0.001):
                if event.state and event.world:
                    trainer.reply(event.world, np.full((4, 3), event.state.rewards[0]))
            for world, actions in end.receive(0.001):
                assert (actions == world).all()
                ticks[world] += 1
                state.rewards[:] = world
                end.send(world, state)
        assert ticks[0] == 0


def test_simulator_end_with_nobody_there_names_the_endpoint(vacant_port):
    end = connect([vacant_port], timeout=0.05)
    end.send(0, end.blank_state())
    with pytest.raises(PeerTimeout, match=rf"no word from the trainer at tcp://127.0.0.1:{vacant_port} for 0\.05 s"):
        end.receive()


def test_simulator_end_times_out_only_while_a_reply_is_due(peers, monkeypatch):
    trainer, port = peers.trainer()
    with connect([port]) as end:
        end.send(0, state := end.blank_state())
        acknowledge(end, trainer)
        next_message(end, trainer)
        trainer.send(pack(CLASSIC.actions()))
        assert len(end.receive()) == 1
        let_time_pass(monkeypatch, 2 * TIMEOUT)
        assert end.receive(0) == []

        end.send(0, state)
        trainer.close()
        assert end.receive(0) == []
        let_time_pass(monkeypatch, TIMEOUT)
        with pytest.raises(PeerTimeout, match=f"no word from the trainer at tcp://127.0.0.1:{port}"):
            end.receive(0)


def test_simulator_end_does_not_hang_on_what_is_no_reply(peers):
    trainer, port = peers.trainer(zmq.ROUTER)
    with connect([port]) as end:
        peer, *_ = trainer.recv_multipart()
        trainer.send_multipart([peer, b"no envelope"])
        assert end.receive(0.1) == []


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ([b"ok"], "actions frame has 2 bytes, expected 48"),
        ([bytes(52)], "actions frame has 52 bytes, expected 48"),
        ([pack([math.inf] * 12)], "actions frame of 48 bytes .* holds inf"),
        ([bytes(48), b""], "reply has 2 frames, expected 1"),
    ],
)
def test_simulator_end_names_a_bad_reply(peers, reply, message):
    trainer, port = peers.trainer()
    with connect([port]) as end:
        end.send(0, end.blank_state())
        acknowledge(end, trainer)
        next_message(end, trainer)
        trainer.send_multipart(reply)
        with pytest.raises(ProtocolError, match=f"trainer at tcp://127.0.0.1:{port}: .*{message}"):
            end.receive()


def test_simulator_end_refuses_to_speak_out_of_turn(peers):
    with connect([peers.trainer()[1], peers.trainer()[1]]) as end:
        state = end.blank_state()
        end.send(0, state)
        end.finish(1)
        with pytest.raises(RuntimeError, match="world 0 has yet to receive"):
            end.send(0, state)
        with pytest.raises(RuntimeError, match="world 0 has yet to receive"):
            end.finish(0)
        with pytest.raises(RuntimeError, match="world 1 has finished"):
            end.send(1, state)
        with pytest.raises(IndexError, match="no world -1"):
            end.send(-1, state)
    with pytest.raises(RuntimeError, match="is closed"):
        end.send(0, state)
