"""Seeded damage and disorder, judged by references written with `struct`."""

import contextlib
import functools
import math
import random
import struct
from collections import Counter

import pytest
import zmq

from swarm_zmq import Codec, EventKind, Handshake, ProtocolError, TrainerEnd

from .forms import END, FORMS, Form, pack
from .peers import TIMEOUT, is_free


def damage(frames: list[bytes], rng: random.Random) -> list[bytes]:
    frames = list(frames)
    for _ in range(rng.randint(1, 3)):
        index = rng.randrange(len(frames))
        frame, other = frames[index], rng.randrange(len(frames))
        place = rng.randrange(len(frame) + 1)
        match rng.randrange(12):
            case 0:
                frames[index] = frame[:place]
            case 1:
                frames[index] = frame + rng.randbytes(rng.randint(1, 8))
            case 2 if len(frames) > 1:
                del frames[index]
            case 3:
                frames.insert(other, frame)
            case 4:
                frames[index], frames[other] = frames[other], frame
            case 5:
                frames[index] = rng.randbytes(len(frame))
            case _:
                patch = rng.choice([rng.randbytes(1), b"\x01", b"\x7f", b"\xff", b"\x80\x7f", b"\xff\xff"])
                frames[index] = (frame[:place] + patch + frame[place + len(patch) :])[: len(frame)]
    return frames


@functools.cache
def frame_sizes(form: Form) -> list[int]:
    return [len(frame) for frame in form.state()]


def is_state(frames: list[bytes], form: Form) -> bool:
    if [len(frame) for frame in frames] != frame_sizes(form):
        return False
    status, observations, failures, *others = frames
    flags = [*status, *(flag for (flag,) in struct.iter_unpack("<I", failures))]
    floats = [value for frame in (observations, *others) for (value,) in struct.iter_unpack("<f", frame)]
    return status[0] == 0 and max(flags) <= 1 and all(map(math.isfinite, floats))


def is_handshake(frame: bytes) -> bool:
    if len(frame) not in (32, 36):
        return False
    *counts, scale, prisms = struct.unpack("<9f", frame.ljust(36, b"\0"))
    limits = [(1, 1024), (0, 1024), (1, 256), (3, 3), (4, 4), (0, 2**24), (0, 1), (0, 256)]
    pairs = zip([*counts, prisms], limits, strict=True)
    return math.isfinite(scale) and all(count.is_integer() and low <= count <= high for count, (low, high) in pairs)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FORMS)
def test_fuzzing_states_are_taken_exactly_when_valid(name):
    form, rng, verdicts = FORMS[name], random.Random(name), Counter()
    codec, whole = Codec(Handshake.decode(form.handshake())), form.state()
    for _ in range(2000):
        frames = damage(whole, rng)
        verdicts[valid := is_state(frames, form)] += 1
        if valid:
            assert codec.encode_state(codec.decode_state(frames)) == frames
        else:
            with pytest.raises(ProtocolError, match="frame"):
                codec.decode_state(frames)
    assert min(verdicts[True], verdicts[False]) > 200


@pytest.mark.filterwarnings("error")
def test_fuzzing_handshakes_are_taken_exactly_when_valid():
    rng, verdicts = random.Random(0), Counter()
    for _ in range(10_000):
        frame = damage([rng.choice(list(FORMS.values())).handshake()], rng)[0]
        verdicts[valid := is_handshake(frame)] += 1
        if valid:
            floats = f"<{len(frame) // 4}f"  # Compared as numbers, since a count of -0.0 comes back as 0.
            assert struct.unpack(floats, Handshake.decode(frame).encode()) == struct.unpack(floats, frame)
        else:
            with pytest.raises(ProtocolError, match="handshake frame"):
                Handshake.decode(frame)
    assert min(verdicts[True], verdicts[False]) > 200


class FlakySimulator:
    """A simulator that keeps to the protocol but is killed and started again at random, and what it expects."""

    def __init__(self, peers, port: int, form: Form) -> None:
        self._peers, self._port, self.form = peers, port, form
        self.socket, self.next, self.owed = None, "handshake", None

    def send_next(self, rng: random.Random) -> EventKind | None:
        if self.next == "handshake" or self.owed or rng.random() < 0.1:
            earlier, self.socket, self.owed = self.socket, self._peers.simulator(self._port), None
            if earlier:
                earlier.close()
            self.socket.send(self.form.handshake())
            self.next = "counts" if self.form.prisms and rng.random() < 0.7 else "state"
            return EventKind.RESTART if earlier else EventKind.HANDSHAKE
        if rng.random() < 0.05:
            self.socket.send(END)
            self.next = "handshake"
            return EventKind.EXPERIMENT_END
        if self.next == "counts":
            self.socket.send(pack([4] * self.form.prisms, "I"))
            self.next = "vertices"
            return None
        if self.next == "vertices":
            self.socket.send(rng.choice([bytes(8), pack([1.0, 2.0])]) * 4 * self.form.prisms)
            self.next = "state"
            return EventKind.OUTLINE
        done = rng.random() < 0.3
        self.socket.send_multipart(self.form.state(done))
        self.owed = b"ok" if done else pack(self.form.actions())
        return EventKind.EPISODE_END if done else EventKind.STATE


@pytest.mark.parametrize("seed", range(4))
def test_fuzzing_worlds_keep_in_step_through_restarts(peers, seed):
    rng, forms, seen = random.Random(seed), [Form(), Form(prisms=1), Form(robots=2, prisms=9, gate=1)], set()
    with TrainerEnd([0] * len(forms), timeout=10 * TIMEOUT) as end:
        simulators = [FlakySimulator(peers, port, form) for port, form in zip(end.ports, forms, strict=True)]
        for _ in range(400):
            simulator = simulators[world := rng.randrange(len(simulators))]
            if simulator.owed and rng.random() < 0.9:
                end.reply(world, simulator.form.actions())
                assert simulator.socket.recv_multipart() == [simulator.owed]
                simulator.owed = None
            elif kind := simulator.send_next(rng):
                assert [(event.world, event.kind) for event in end.receive(TIMEOUT)] == [(world, kind)]
                seen.add(kind)
                if not simulator.owed and kind is not EventKind.EXPERIMENT_END:
                    assert simulator.socket.recv_multipart() == [b"ok"]
            else:
                while not simulator.socket.poll(0):
                    assert end.receive(0.001) == []
                assert simulator.socket.recv_multipart() == [b"ok"]
            assert [world.awaits_reply for world in end.worlds] == [bool(simulator.owed) for simulator in simulators]
    assert seen == set(EventKind) - {EventKind.SILENCE}


@pytest.mark.parametrize("seed", range(4))
def test_fuzzing_disorder_ends_in_a_protocol_error_and_a_free_port(peers, seed):
    rng, states_received = random.Random(seed), 0
    for _ in range(60):
        form = rng.choice([Form(), Form(prisms=2, obstacles=1)])
        messages = [[form.handshake()], [pack([3, 3], "I")], [bytes(48)], [END], form.state(1), *[form.state()] * 10]
        end = TrainerEnd([0], timeout=TIMEOUT)
        with peers.simulator(end.ports[0], zmq.DEALER) as simulator:
            simulator.send_multipart([b"", form.handshake()])
            for frames in rng.choices(messages, k=20):
                simulator.send_multipart([b"", *(damage(frames, rng) if rng.random() < 0.2 else frames)])
            simulator.send_multipart([b"", b"?"])
            with contextlib.suppress(ProtocolError):
                while events := end.receive():
                    if state := events[0].state:
                        assert is_state(Codec(end.worlds[0].handshake).encode_state(state), form)
                        end.reply(0, form.actions())
                        states_received += 1
            assert is_free(end.ports[0])
    assert states_received > 60
