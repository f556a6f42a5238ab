import math

import numpy as np
import pytest

from swarm_zmq import ProtocolError, ZMQ_Utility

from .forms import END, FORMS, Form, pack

PER_ROBOT = {
    "observations": "parse_obs",
    "failures": "parse_failures",
    "rewards": "parse_rewards",
    "stats": "parse_stats",
    "poses": "parse_robot_stats",
}
WHOLE = {"payload": "parse_obj_stats", "obstacles": "parse_obstacle_stats", "gate": "parse_gate_stats"}


def utility_for(form: Form) -> ZMQ_Utility:
    utility = ZMQ_Utility()
    utility.get_params(form.handshake())
    utility.set_obstacles_fields()
    return utility


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_zmq_utility_parses_every_form(form):
    utility = utility_for(form)
    for (name, values), frame in zip(form.fields().items(), form.state()[1:], strict=True):
        parsed = getattr(utility, (PER_ROBOT | WHOLE)[name])(frame)
        if name in PER_ROBOT:
            assert isinstance(parsed, list)
            arrays, expected = parsed, np.reshape(values, (form.robots, -1)).tolist()
        else:
            arrays, expected = [parsed], [np.ravel(values).tolist()]
        assert [array.tolist() for array in arrays] == expected
        assert {array.dtype for array in arrays} == {np.dtype(np.intc if name == "failures" else np.float32)}
        assert all(array.flags.writeable for array in arrays)


def test_zmq_utility_params():
    params = utility_for(Form(obstacles=2, gate=1)).params
    assert params.pop("distance_to_goal_normalization_factor") == pytest.approx(15.338)
    names = ["num_robots", "num_obstacles", "num_obs", "num_actions", "num_stats", "alphabet_size", "use_gate"]
    assert params == dict(zip(names, [4, 2, 31, 3, 4, 1, 1], strict=True))
    assert {type(value) for value in params.values()} == {int}
    assert utility_for(Form(prisms=2)).params["num_prisms"] == 2


def test_zmq_utility_status():
    utility = ZMQ_Utility()
    assert utility.parse_status(END) == (True, True, False)
    assert [type(flag) for flag in utility.parse_status(END)] == [bool] * 3
    assert utility.parse_status(b"\x00\x01\x01") == (False, True, True)


@pytest.mark.parametrize("container", [list, np.array, lambda rows: dict(enumerate(map(tuple, rows)))])
def test_zmq_utility_serializes_actions(container):
    message = utility_for(Form()).serialize_actions(container(Form().actions()))
    assert isinstance(message, bytearray)
    assert message == pack(Form().actions())


@pytest.mark.parametrize(("form", "last"), [(Form(), "ProxVal_23"), (Form(observed=15, prisms=1), "ProxVal_7")])
def test_zmq_utility_fields_name_what_the_frames_hold(form, last):
    utility, frames, fields = utility_for(form), form.state(), form.fields()
    first_robot = utility.parse_msg(frames[1][: 4 * form.observed], "obs", utility.OBS_FIELDS, utility.OBS_FMT)
    assert [first_robot["cyl_angle2robot"], first_robot[last]] == [fields["observations"][0][at] for at in (5, -1)]
    payload = utility.parse_msg(frames[6], "obj_stats", utility.OBJ_STATS_FIELDS, utility.OBJ_STATS_FMT)
    assert (payload["z_deg"], "comY" in payload) == (fields["payload"][5], bool(form.prisms))
    assert utility.parse_msg(form.handshake(), "params", utility.PARAMS_FIELDS, utility.PARAMS_FMT) == utility.params


def test_zmq_utility_obstacle_fields_may_be_set_twice():
    utility = utility_for(Form(obstacles=2))
    utility.set_obstacles_fields()
    assert utility.OBSTACLE_STATS_FIELDS == ["obs_0_x", "obs_0_y", "obs_1_x", "obs_1_y"]
    assert utility.OBSTACLE_STATS_FMT == "4f"
    assert utility.parse_obstacle_stats(pack([1, 2, 3, 4])).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("parse_rewards", [bytes(12)], "rewards frame has 12 bytes, expected 16"),
        ("parse_rewards", [bytes(20)], "rewards frame has 20 bytes, expected 16"),
        ("parse_rewards", [pack([0, 0, math.nan, 0])], "rewards frame .* holds nan"),
        ("parse_status", [b"\x00\x02\x00"], "status frame .* holds 2"),
        ("parse_msg", [bytes(3), "own", ["value"], "1f"], "own frame has 3 bytes, expected 4"),
        ("serialize_actions", [np.zeros((5, 3))], r"actions frame .* \(5, 3\), expected 48"),
    ],
)
def test_zmq_utility_names_a_bad_frame(method, arguments, message):
    with pytest.raises(ProtocolError, match=message):
        getattr(utility_for(Form()), method)(*arguments)


def test_zmq_utility_needs_the_handshake_first():
    with pytest.raises(RuntimeError, match="call get_params"):
        ZMQ_Utility().parse_obs(bytes(124))
