import math
import struct

import numpy as np
import pytest
import zmq

from swarm_zmq import Codec, Handshake, ProtocolError, State

from .forms import END, FORMS, Form, pack

every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
NON_FINITE = [struct.pack("<f", value) for value in (math.nan, math.inf, -math.inf)] + [b"\x01\x00\x80\xff"]


def codec_for(form: Form) -> Codec:
    return Codec(Handshake.decode(form.handshake()))


@every_form
def test_handshake_bytes(form):
    sizes = {"robots": form.robots, "obstacles": form.obstacles, "gate": bool(form.gate), "prisms": form.prisms}
    assert Handshake(observation_size=form.observed, **sizes).encode() == form.handshake()
    decoded = Handshake.decode(form.handshake())
    assert decoded == Handshake(observation_size=form.observed, distance_scale=float(np.float32(15.338)), **sizes)
    assert type(decoded.robots) is int


def test_handshake_bytes_spelled_out():
    expected = "00008040 00000040 0000f841 00004040 00008040 0000803f 00000000 00007841"
    assert Handshake(robots=4, obstacles=2, distance_scale=15.5).encode() == bytes.fromhex(expected)


@pytest.mark.parametrize("size", [0, 3, 28, 31, 33, 40])
def test_handshake_of_another_size_is_refused(size):
    with pytest.raises(ProtocolError, match=f"handshake frame has {size} bytes, expected 32 bytes .* or 36 bytes"):
        Handshake.decode(bytes(size))


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (0, 0, "robots as 0, .* 1 to 1024"),
        (0, 2.5, "robots as 2.5"),
        (0, 1025, "robots as 1025"),
        (0, 1e30, r"robots as 1e\+30"),
        (1, -1, "obstacles as -1"),
        (1, 1025, "obstacles as 1025, .* 0 to 1024"),
        (2, 0, "observation_size as 0"),
        (2, 257, "observation_size as 257, .* 1 to 256"),
        (3, 2, "2 actions a robot, expected 3"),
        (4, 5, "5 stats a robot, expected 4"),
        (5, 0.5, "alphabet_size as 0.5"),
        (6, 2, "gate as 2"),
        (8, 257, "prisms as 257, .* 0 to 256"),
        *((index, math.nan, rf"holds nan at \[{index}\]") for index in range(9)),
    ],
)
def test_handshake_counts_are_validated(index, value, message):
    frame = bytearray(Form(prisms=1).handshake())
    struct.pack_into("<f", frame, 4 * index, value)
    with pytest.raises(ProtocolError, match=f"handshake frame .*{message}"):
        Handshake.decode(frame)


def test_codec_frame_sizes_of_four_robots_and_two_obstacles():
    codec = Codec(Handshake(robots=4, obstacles=2))
    assert [len(frame) for frame in codec.encode_state(codec.blank_state())] == [3, 496, 16, 16, 64, 96, 28, 16]


@every_form
@pytest.mark.parametrize(("done", "reached"), [(0, 0), (1, 0), (1, 1)])
def test_codec_state_bytes(form, done, reached):
    codec, fields, frames = codec_for(form), form.fields(), form.state(done, reached)
    arrays = {name: np.array(values) for name, values in fields.items()}
    assert codec.encode_state(State(**arrays, episode_done=done, reached_goal=reached)) == frames

    state = codec.decode_state(frames)
    assert {name: getattr(state, name).tolist() for name in fields} == fields
    assert all(getattr(state, name) is None for name in {"obstacles", "gate"} - set(fields))
    assert (state.episode_done, state.reached_goal) == (bool(done), bool(reached))
    assert (state.observations.dtype, state.failures.dtype) == (np.float32, np.uint32)


@every_form
def test_codec_action_bytes(form):
    codec, frame = codec_for(form), pack(form.actions())
    assert codec.encode_actions(form.actions()) == frame
    assert codec.encode_actions(np.asfortranarray(form.actions(), ">f4")) == frame
    assert codec.decode_actions(frame).tolist() == form.actions()


@every_form
@pytest.mark.parametrize("holder", [bytes, bytearray, zmq.Frame, lambda frame: memoryview(b"-" + frame)[1:]])
def test_codec_arrays_share_the_frames_memory(form, holder):
    codec, frames = codec_for(form), [holder(frame) for frame in form.state()]
    state = codec.decode_state(frames)
    for name, frame in zip(form.fields(), frames[1:], strict=True):
        assert np.shares_memory(getattr(state, name), np.frombuffer(frame, np.uint8))
    actions = holder(pack(form.actions()))
    assert np.shares_memory(codec.decode_actions(actions), np.frombuffer(actions, np.uint8))


@every_form
@pytest.mark.parametrize("change", [-3, -1, 1, 4])
def test_codec_names_a_short_or_long_frame(form, change):
    for index, name in enumerate(["status", *form.fields()]):
        frames = form.state()
        size = len(frames[index])
        frames[index] = (frames[index] + bytes(4))[: size + change]
        with pytest.raises(ProtocolError, match=f"the {name} frame has {size + change} bytes, expected {size} bytes"):
            codec_for(form).decode_state(frames)


@every_form
def test_codec_names_the_first_missing_frame(form):
    frames = form.state()
    for kept, name in enumerate(["status", *form.fields()]):
        message = (
            f"the {name} frame of {len(frames[kept])} bytes .* missing: .* {kept} frames .* expected {len(frames)}"
        )
        with pytest.raises(ProtocolError, match=message):
            codec_for(form).decode_state(frames[:kept])


def test_codec_names_a_frame_missing_from_the_middle():
    frames = Form().state()
    del frames[4]
    with pytest.raises(ProtocolError) as refusal:
        codec_for(Form()).decode_state(frames)
    assert str(refusal.value) == (
        "the stats frame of 64 bytes (4 x 4 float32) is missing: the state has 6 frames of [3, 496, 16, 16, 96, 28] "
        "bytes, expected 7 of [3, 496, 16, 16, 64, 96, 28]"
    )


@every_form
@pytest.mark.parametrize("extra", [1, 5000])
def test_codec_names_an_extra_frame(form, extra):
    frames = form.state()
    message = f"frame {len(frames)}, of 5 bytes, is extra: .* {len(frames) + extra} frames .* expected {len(frames)}"
    with pytest.raises(ProtocolError, match=message) as refusal:
        codec_for(form).decode_state(frames + [bytes(5)] * extra)
    assert len(str(refusal.value)) < 300


@every_form
def test_codec_finds_a_non_finite_number_in_any_place(form):
    codec = codec_for(form)
    for index, name in enumerate(form.fields(), start=1):
        frames = form.state()
        whole = frames[index]
        for place in range(0, len(whole), 4):
            for number in NON_FINITE:
                frames[index] = whole[:place] + number + whole[place + 4 :]
                with pytest.raises(ProtocolError, match=f"the {name} frame of {len(whole)} bytes .* holds"):
                    codec.decode_state(frames)


def test_codec_takes_the_largest_finite_numbers():
    largest = float(np.finfo(np.float32).max)
    codec, frames = codec_for(Form()), Form().state()
    frames[3] = pack([largest, -largest, 2.0**127, 0.0])
    state = codec.decode_state(frames)
    assert state.rewards.tolist() == [largest, -largest, 2.0**127, 0.0]
    assert codec.encode_state(state) == frames


@pytest.mark.parametrize(
    ("index", "frame", "message"),
    [
        (0, b"\x00\x02\x00", r"status frame .* holds 2 at \[1\], expected 0 or 1"),
        (0, END, "status frame ends the experiment, so it must come alone"),
        (2, pack([0, 0, 0, 2], "I"), r"failures frame .* holds 2 at \[3\], expected 0 or 1"),
        (2, pack([1.0, 0, 0, 0]), "failures frame .* holds 1065353216"),
    ],
)
def test_codec_refuses_flags_that_are_not(index, frame, message):
    frames = Form().state()
    frames[index] = frame
    with pytest.raises(ProtocolError, match=message):
        codec_for(Form()).decode_state(frames)


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        (None, "was given nothing, expected 24 bytes"),
        (np.zeros((3, 2)), r"shape \(3, 2\), expected 24 bytes \(2 x 3 float32\)"),
        (np.zeros(6), r"shape \(6,\)"),
        ([[0, 0, 0], [0, 0]], "rows of unequal length"),
        ([["1", "2", "3"]] * 2, "was given str"),
        ([[0, 0, 0], [0, math.nan, 0]], r"holds nan at \[1, 1\]"),
        ([[1e300, 0, 0], [0, 0, 0]], r"holds inf at \[0, 0\]"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_codec_refuses_to_send_bad_actions(actions, message):
    with pytest.raises(ProtocolError, match=f"the actions frame .*{message}"):
        codec_for(Form(robots=2)).encode_actions(actions)


@pytest.mark.parametrize(
    ("name", "value"), [("failures", [0, -1]), ("failures", [0.5, 0]), ("gate", None), ("rewards", [0, math.inf])]
)
def test_codec_refuses_to_send_a_bad_state(name, value):
    codec = codec_for(Form(robots=2, gate=1))
    state = codec.blank_state()
    setattr(state, name, value)
    with pytest.raises(ProtocolError, match=f"the {name} frame"):
        codec.encode_state(state)
