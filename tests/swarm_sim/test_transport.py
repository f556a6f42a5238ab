import numpy as np
import pytest
from safetensors.numpy import load, save

from swarm_sim import Transport, TransportConfig

from .scenes import assert_same, coast, random_actions, scene

BUSY = TransportConfig(
    num_obstacles=3, use_gate=True, max_num_robot_failures=2, chance_failure=0.8, max_ticks=300, action_repeat=20
)


def test_transport_tick_has_the_documented_shapes_and_fresh_arrays():
    sim = Transport(BUSY, 3)
    first, second = sim.reset(0), sim.step(np.zeros((3, 4), int))
    assert (sim.worlds, sim.robots, sim.observation_size, sim.action_count) == (3, 4, 31, 9)
    assert {name: (array.shape, array.dtype.name) for name, array in second._asdict().items()} == {
        "observation": ((3, 4, 31), "float32"),
        "reward": ((3, 4), "float32"),
        "alive": ((3, 4), "bool"),
        "terminated": ((3,), "bool"),
        "truncated": ((3,), "bool"),
        "first_turn": ((3,), "float32"),
        "last_turn": ((3,), "float32"),
        "ticks": ((3,), "int64"),
        "robot_states": ((3, 4, 4), "float32"),
        "payload": ((3, 3), "float32"),
        "payload_velocity": ((3, 2), "float32"),
        "headings": ((3, 4), "float32"),
        "goal": ((3, 2), "float32"),
        "net_force": ((3, 2), "float32"),
    }
    assert not any(map(np.shares_memory, first, second))


def test_transport_resets_on_the_step_after_an_end():
    sim, _ = scene((2.49999, 0, 0), wheels=10, fail_ticks=[-1, -1, 0, -1])
    final = coast(sim)
    assert final.terminated[0]
    assert final.observation[0, 1, 6] < 2
    assert sim.layout(0).start == (2.49999, 0)

    first = sim.step(np.ones((1, 4, 2)))
    assert first.alive.all()
    assert first.payload[0, 0] < -5.9
    nothing = (first.reward, first.terminated, first.truncated, first.ticks, first.first_turn, first.last_turn)
    assert not any(array.any() for array in (*nothing, first.observation[..., 2:4], first.robot_states[..., 2:]))
    assert coast(sim).ticks[0] == 1


@pytest.mark.parametrize("held_out", [False, True])
def test_transport_worlds_do_not_depend_on_the_batch(held_out):
    few, many, rng = Transport(BUSY, 2), Transport(BUSY, 19), np.random.default_rng(0)
    assert_same(many.reset(5, held_out=held_out), few.reset(5, held_out=held_out), slice(2))
    for _ in range(50):
        actions = random_actions(many, rng)
        assert_same(many.step(actions), few.step(actions[:2]), slice(2))


def test_transport_next_episode_does_not_depend_on_the_last():
    slow, quick = (Transport(BUSY, 1, continuous=True) for _ in range(2))
    slow.reset(0)
    quick.reset(0)
    quick.place(0, payload=(4, 0, 0))
    assert_same(coast(slow, 16), coast(quick, 2))
    np.testing.assert_equal(slow.state(), quick.state())


def test_transport_seeds_worlds_episodes_and_held_out_all_differ():
    sim, starts = Transport(TransportConfig(max_ticks=1), 20, continuous=True), []
    for seed in (0, 1, 2**32, 2**64 - 1):
        for held_out in (False, True):
            starts += [sim.reset(seed, held_out=held_out).payload, coast(sim, 2).payload, coast(sim, 2).payload]
    assert len(np.unique(np.concatenate(starts), axis=0)) == 4 * 2 * 3 * 20


def test_transport_inactive_worlds_wait():
    paused, plain = Transport(BUSY, 2), Transport(BUSY, 2)
    paused.reset(0)
    plain.reset(0)
    actions = np.array([[8, 7, 5, 8]] * 2)
    for _ in range(35):
        expected = plain.step(actions)
        assert_same(paused.step(actions, active=[True, False]), expected, 0, 0)
        assert_same(paused.step(actions, active=[False, True]), expected, 1, 1)


@pytest.mark.parametrize("held_out", [False, True])
@pytest.mark.parametrize("saved_after", [9, 15], ids=["mid-episode", "at an end"])
def test_transport_restore_continues_bit_for_bit(held_out, saved_after):
    sim, copy, rng = Transport(BUSY, 5), Transport(BUSY, 5), np.random.default_rng(0)
    sim.reset(2**63 + 1, held_out=held_out)
    for _ in range(saved_after):
        sim.step(random_actions(sim, rng))
    state = sim.state()
    steps = [(actions := random_actions(sim, rng), sim.step(actions)) for _ in range(40)]
    copy.restore(load(save(state)))
    for actions, expected in steps:
        assert_same(copy.step(actions), expected)
    np.testing.assert_equal(copy.state(), sim.state())


@pytest.mark.parametrize("shape", ["disc", "prism"])
def test_transport_restore_reads_the_first_version(shape):
    """That version's robots were fixed 0.1 m from the outline. Here they drive along x at full speed."""
    sim, _ = scene(wheels=10, payload_shape=shape)
    fields = {
        "world": "x y yaw vx vy spin start_x start_y mass inertia friction traction slot_x slot_y arm_x arm_y "
        "tick episode ended noise_key",
        "robot": "heading left right x y cos sin slot_x slot_y arm_x arm_y proximity alive fail_tick",
    }
    kept = {f"{record}.{name}" for record, names in fields.items() for name in names.split()}
    old = {name: array for name, array in sim.state().items() if "." not in name or name in kept}
    old |= {"version": np.array([1]), "world.vx": np.array([0.1]), "robot.grip": np.full((1, 4), 0.6)}
    old |= {name: old[name] * 0.6 / 0.591 for name in old if name.startswith(("robot.slot", "robot.arm"))}
    resumed = Transport(sim.config, 1, continuous=True)
    resumed.restore(old)
    np.testing.assert_allclose(resumed.place(0).robot_states[..., :2], sim.place(0).robot_states[..., :2])
    np.testing.assert_allclose(coast(resumed, 10).payload[0], [-4.9, 0, 0], atol=0.01)


def test_transport_restore_refuses_what_does_not_fit():
    sim, other = Transport(BUSY, 2), Transport(BUSY, 3)
    sim.reset(0)
    other.reset(1)
    state = sim.state()
    for wrong, message in [
        (other.state(), "same worlds"),
        (state | {"version": np.array([4])}, "version 4"),
        ({name: array for name, array in state.items() if name != "obstacles"}, "lacks 'obstacles'"),
    ]:
        with pytest.raises(ValueError, match=message):
            sim.restore(wrong)
    np.testing.assert_equal(sim.state(), state)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda sim: Transport(BUSY, 0), "worlds must"),
        (lambda sim: sim.reset(-1), "seed must"),
        (lambda sim: sim.reset(None), "seed must"),
        (lambda sim: sim.layout(1), "world must"),
        (lambda sim: sim.step(np.zeros((1, 4, 2)), active=[0]), "active must"),
        (lambda sim: sim.place(0, payload=(0, 0)), "payload must"),
        (lambda sim: sim.place(0, payload=(0, 0, 0), headings=[0, 0, 0, np.nan]), "headings must"),
        (lambda sim: sim.place(0, wheels=np.full((4, 2), 11)), "wheels must"),
        (lambda sim: sim.place(0, obstacles=[(0, 0)]), "obstacles must"),
    ],
)
def test_transport_mistakes_are_named_and_change_nothing(mistake, message):
    sim, _ = scene()
    before = sim.state()
    with pytest.raises(ValueError, match=message):
        mistake(sim)
    np.testing.assert_equal(sim.state(), before)


def test_transport_needs_a_running_episode():
    with pytest.raises(RuntimeError, match="reset"):
        Transport(BUSY, 1).step([[0, 0, 0, 0]])
    sim, _ = scene(max_ticks=1)
    coast(sim)
    with pytest.raises(ValueError, match="has ended"):
        sim.place(0, payload=(0, 0, 0))


def test_transport_release_fails_only_the_chosen_robots():
    sim, chosen = Transport(TransportConfig(), 2), np.array([[False, True, False, False], [False] * 4])
    sim.reset(0)
    sim.release(chosen)
    np.testing.assert_equal(sim.step(np.zeros((2, 4), int)).alive, ~chosen)
    with pytest.raises(ValueError, match=r"booleans of shape \(2, 4\)"):
        sim.release(chosen[0])
