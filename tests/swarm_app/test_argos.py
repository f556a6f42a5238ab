"""Runs against simulators that count, stall, die, restart and talk nonsense."""

import json
import logging
import math
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import zmq

from gsp_agents import Actor
from runkit import Checkpoints, read_metrics
from swarm_app import train
from swarm_app.checkpoint import ACTOR, Checkpoint
from swarm_zmq import sockets, trainer_end

from .fake_argos import EPISODE_TICKS, PATIENCE, Counter, TestIsOver

SMALL = {"hidden-sizes": [8, 8], "warmup": [20], "batch-size": [8], "learn-every": [10], "mem-size": [100_000]}
ARGOS = ["--simulator", "argos", "--device", "cpu", "--save", "run"]
ARGOS += [word for key, values in SMALL.items() for word in (f"--{key}", *values)]
ENDLESS = ["--num-steps", 10**9]
IMPATIENT = ["--simulator-timeout", 2]
ROWS = EPISODE_TICKS + 1
GAMMA = 0.5
LEARNERS = {
    "n-step": ["--n-step", 4, "--gamma", GAMMA],
    "sequences": ["--learning-scheme", "RDDPG", "--sequence-length", 4, "--burn-in", 1, "--learn-every", 1000],
}


@pytest.fixture
def meanwhile():
    """`meanwhile(script)` calls `script(counter)` on a thread. `counter(port, name)` connects a `Counter`."""
    context, is_over, scripts = zmq.Context(), threading.Event(), []

    def counter(port, name=0, **sizes):
        counters.append(Counter(context, is_over, port, name, **sizes))
        return counters[-1].greet()

    def start(script):
        scripts.append(threads.submit(script, counter))
        return scripts[-1]

    counters = []
    with ThreadPoolExecutor(8) as threads:
        yield start
        is_over.set()
    context.destroy(linger=0)
    for script in scripts:
        if not isinstance(script.exception(), TestIsOver):
            script.result()


@pytest.fixture
def skip(monkeypatch):
    """`skip(seconds)` puts the trainer's clock forward, so that a silence need not be sat through."""
    skipped = []
    for module in (sockets, trainer_end):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + sum(skipped)))

    def forward(seconds):
        time.sleep(0.02)  # The trainer starts a turn's clock just after its reply. Too early, it only waits longer.
        skipped.append(seconds)

    return forward


def saved_actor():
    return Actor.load(Checkpoint.read(Path("run")).directory / ACTOR, device="cpu")


def names_in_unbroken_experience():
    """The simulators that the saved replay has met. Each of its rows must be of one episode's consecutive ticks."""
    actor = saved_actor()
    buffer = actor._experience.buffer
    if actor.config.learning_scheme == "RDDPG":
        windows = buffer.sample(50 * len(buffer))
        before, after = windows.observation[:, :-1][windows.mask], windows.observation[:, 1:][windows.mask]
        assert (after - before == [0, 0, 1]).all()
        return set(before[:, 0])
    rows = buffer.take(np.arange(len(buffer)))
    before, after = rows.observation, rows.next_observation
    ticks = after[:, 2] - before[:, 2]
    reached = (after[:, 2] == EPISODE_TICKS) & (after[:, 1] % 2 == 0)
    np.testing.assert_equal(after[:, :2], before[:, :2])
    assert (ticks >= 1).all()
    np.testing.assert_allclose(rows.reward, -(1 - actor.config.gamma**ticks) / (1 - actor.config.gamma), rtol=1e-2)
    np.testing.assert_allclose(rows.discount, np.where(reached, 0, actor.config.gamma**ticks), rtol=1e-5)
    return set(before[:, 0])


def test_scenario_that_the_simulator_contradicts_is_refused(cli, ports, meanwhile):
    meanwhile(lambda counter: counter(ports[0], robots=3).play())
    code, _, errors = cli(*ARGOS, "--port", ports[0], "--num-robots", 4)
    assert (code, "decides, and has num_robots 3, not 4." in errors, Path("run").exists()) == (2, True, False)


def test_setting_for_the_transport_task_is_refused_with_other_robots(cli, ports, meanwhile):
    meanwhile(lambda counter: counter(ports[0]).play())
    code, _, errors = cli(*ARGOS, "--port", ports[0], "--attention", "--prox-filter-angle-deg", 90)
    assert (code, "attention, prox_filter_angle_deg: no effect" in errors) == (2, True)


def test_sizes_come_from_the_handshake_and_an_inherited_scenario_only_warns(cli, ports, meanwhile):
    meanwhile(lambda counter: counter(ports[0], robots=3, observation_size=5, obstacles=1).play())
    scenario = "num_robots: 6\nnum_obstacles: 1\ngate_curriculum: 1\nmax_num_robot_failures: 9\n"
    Path("earlier.yaml").write_text(f"# Run folder format 2\n{scenario}")
    code, _, errors = cli("--config", "earlier.yaml", *ARGOS, "--port", ports[0], "--num-steps", 50)
    assert code == 0
    assert "decides, and has num_robots 3, not 6." in errors
    assert "the simulator decides it: gate_curriculum, max_num_robot_failures\n" in errors
    assert (saved_actor().config.gsp, saved_actor().config.observation_scaling) == (False, "none")
    assert (saved_actor().spec.robots, saved_actor().spec.observation_size) == (3, 5)
    plan = cli("--load", "run", "--simulator", "ARGoS", "--dry-run")[1]
    assert f"argos on 127.0.0.1:{ports[0]}, expecting 3 robots; 5 observations" in plan


@pytest.mark.parametrize(("given", "shown"), [([7, 8, 9], "7-9"), ([7, 9, 8], "7,9,8"), ([], "55555")])
def test_plan_names_the_ports(cli, given, shown):
    plan = cli(*ARGOS, *(["--port", *given] if given else []), "--dry-run")[1]
    assert f"argos on 127.0.0.1:{shown}, " in plan


def test_misspelt_simulator_is_shown_the_names(cli):
    code, _, errors = cli("--simulator", "argoss", "--port", 7)
    assert (code, "builtin, argos, coppeliasim" in errors) == (2, True)


def test_dry_run_neither_binds_nor_waits(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        code, plan, _ = cli(*ARGOS, "--port", port, "--dry-run")
        assert (code, f"argos on 127.0.0.1:{port}" in plan) == (0, True)
        code, _, errors = cli(*ARGOS, "--port", port)
    assert (code, f"127.0.0.1:{port}: the port is in use" in errors) == (2, True)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("flags", "address"), [([], "127.0.0.1"), (["--host", "127.0.0.2"], "127.0.0.2")])
def test_trainer_listens_on_loopback_unless_told_otherwise(cli, ports, flags, address):
    listening = []

    def look(record):
        if record.getMessage().startswith("Waiting"):
            listening.extend(each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN")
        return True

    logger = logging.getLogger("gsp_agents.simulators.argos")
    logger.addFilter(look)
    code, _, errors = cli(*ARGOS, "--port", ports[0], "--simulator-timeout", 0.2, *flags)
    logger.removeFilter(look)
    assert [ip for ip, port in listening if port == ports[0]] == [address]
    assert code == 1
    assert f"no word from the simulator at tcp://{address}:{ports[0]} for 0.2 s (--simulator-timeout)" in errors
    assert "must be started again" in errors
    assert not list(Path().iterdir())


def test_experiments_end_completes_the_run(cli, ports, meanwhile):
    meanwhile(lambda counter: counter(ports[0]).play_episodes(4).finish())
    code, _, errors = cli(*ARGOS, "--port", ports[0], *ENDLESS)
    assert (code, "ended its experiment, after 4 training episodes" in errors) == (0, True)
    last = read_metrics("run")[-1]
    assert (last["train/episodes"], last["train/success_rate"], last["train/return"]) == (4, 0.5, -EPISODE_TICKS)
    assert Checkpoints("run").steps() == [last["step"]]


def test_an_action_is_repeated_and_a_failed_robot_is_told_to_let_go(cli, ports, meanwhile):
    def script(counter):
        simulator = counter(ports[0]).play(4)
        simulator.state.failures[1] = 1
        simulator.play(ROWS - 4).finish()
        return np.array(simulator.actions)

    played = meanwhile(script)
    assert cli(*ARGOS, "--port", ports[0], "--action-repeat", 3, "--learning-scheme", "DDPG")[0] == 0
    actions = played.result(PATIENCE)
    steps = actions[:, 0].reshape(3, 3, 3)
    assert (steps == steps[:, :1]).all()
    assert len(np.unique(steps[:, 0], axis=0)) == 3
    assert not actions[:4, :, 2].any()
    assert (actions[4:, 1] == [0, 0, 1]).all()


@pytest.mark.parametrize("learner", LEARNERS)
def test_death_saves_and_fails_and_a_resume_leaves_a_gap(cli, ports, meanwhile, skip, learner):
    meanwhile(lambda counter: (counter(ports[0], name=1).play(3 * ROWS + 6), skip(2)))
    code, _, errors = cli(*ARGOS, *LEARNERS[learner], "--port", ports[0], *IMPATIENT, "--num-steps", 100)
    [step] = Checkpoints("run").steps()
    assert code == 1
    assert f"no word from the simulator at tcp://127.0.0.1:{ports[0]} for 2 s" in errors
    assert "or was cut off for a frame of over 16 MiB" in errors
    assert f"Step {step} is saved: continue with --load run" in errors
    assert step >= 3 * ROWS + 6
    assert Path("run/report.html").is_file()

    meanwhile(lambda counter: counter(ports[1], name=2).play())
    code, _, errors = cli("--load", "run", "--port", ports[1], "--simulator-timeout", PATIENCE)
    assert (code, "warning" in errors) == (0, False)
    assert read_metrics("run")[-1]["step"] == 100
    assert names_in_unbroken_experience() == {1, 2}


@pytest.mark.parametrize("learner", LEARNERS)
def test_restart_leaves_a_gap_and_training_goes_on(cli, ports, meanwhile, learner):
    def script(counter):
        for name, states in enumerate([ROWS + 6, 1, ROWS, 3]):
            counter(ports[0], name).play(states)
        counter(ports[0], name=4).play_episodes(2).finish()

    meanwhile(script)
    code, _, errors = cli(*ARGOS, *LEARNERS[learner], "--port", ports[0], *ENDLESS)
    assert (code, errors.count("has started again")) == (0, 4)
    assert names_in_unbroken_experience() == {0, 2, 3, 4}
    assert read_metrics("run")[-1]["train/episodes"] == 4


def test_slow_and_absent_simulators_stall_no_other(cli, ports, meanwhile):
    """Had the trainer waited for either, it would have had to report a silence first."""

    def script(counter):
        counter(ports[0], name=1).play(4)
        counter(ports[2], name=2).play()

    meanwhile(script)
    code, _, errors = cli(*ARGOS, "--port", *ports, "--num-steps", 300, "--simulator-timeout", PATIENCE)
    assert (code, "No word" in errors) == (0, False)
    assert names_in_unbroken_experience() == {1, 2}


def test_silent_simulator_is_left_out_until_it_speaks_and_the_run_fails_with_the_last(
    cli, ports, meanwhile, skip, caplog
):
    def script(counter):
        sleeper = counter(ports[0], name=1).play(4)
        steady = counter(ports[1], name=2)
        while "Going on without it" not in caplog.text:
            steady.play(1)
            skip(0.2)
        for _ in range(3 * ROWS - 4):
            sleeper.play(1)
            steady.play(1)
        skip(2)

    meanwhile(script)
    code, _, errors = cli(*ARGOS, *LEARNERS["n-step"], "--port", *ports[:2], *IMPATIENT, *ENDLESS)
    first, second = (f"tcp://127.0.0.1:{port}" for port in ports[:2])
    assert code == 1
    assert f"warning: No word from the simulator at {first} for 2 s" in errors
    assert f"The simulator at {first} is back." in errors
    assert f"error: no word from the simulator at {first}, {second}" in errors
    assert names_in_unbroken_experience() == {1, 2}
    buffer = saved_actor()._experience.buffer
    seen = buffer.take(np.arange(len(buffer))).observation
    ticks = {(episode, tick) for name, episode, tick in seen.tolist() if name == 1}
    assert {tick for episode, tick in ticks if episode == 0} == {0, 1, 2}
    assert {tick for episode, tick in ticks if episode == 2} == set(range(EPISODE_TICKS))


@pytest.mark.parametrize("other_connects", [False, True])
def test_run_that_went_on_without_a_dead_simulator_completes_and_fails(
    cli, ports, meanwhile, skip, caplog, other_connects
):
    def script(counter):
        if other_connects:
            counter(ports[1]).play(3)
        steady = counter(ports[0])
        while "Going on without it" not in caplog.text:
            steady.play(1)
            skip(0.2)
        steady.play()

    meanwhile(script)
    code, _, errors = cli(*ARGOS, "--port", *ports[:2], *IMPATIENT, "--num-steps", 300)
    assert saved_actor().steps >= 300
    assert code == other_connects
    assert (f"saved, but it lost the simulator at tcp://127.0.0.1:{ports[1]}" in errors) == other_connects


@pytest.mark.parametrize(("other_connects", "code"), [(False, 0), (True, 1)])
def test_experiment_fails_if_a_simulator_died_but_not_if_a_port_stayed_empty(
    cli, ports, meanwhile, skip, other_connects, code
):
    def script(counter):
        if other_connects:
            counter(ports[1]).play(3)
        steady = counter(ports[0])
        for _ in range(2 * ROWS):
            steady.play(1)
            skip(0.06)
        steady.finish()

    meanwhile(script)
    assert cli(*ARGOS, "--port", *ports[:2], *IMPATIENT, *ENDLESS)[0] == code
    assert read_metrics("run")[-1]["train/episodes"] == 2


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda f: [f[0], f[1][:-4], *f[2:]], "the observations frame has 20 bytes, expected 24 bytes (2 x 3"),
        (lambda f: [*f[:5], f[5] + bytes(4), f[6]], "the poses frame has 52 bytes, expected 48 bytes"),
        (lambda f: f[:-1], "the payload frame of 28 bytes (7 float32) is missing"),
        (
            lambda f: [*f[:3], np.float32([0, math.nan]).tobytes(), *f[4:]],
            "rewards frame of 8 bytes (2 float32) holds",
        ),
    ],
    ids=["short", "long", "missing", "non-finite"],
)
def test_bad_frame_is_named_and_the_run_is_saved(cli, ports, meanwhile, spoil, said):
    def script(counter):
        simulator = counter(ports[0]).play(15)
        simulator.exchange(spoil(simulator.next_frames()))

    meanwhile(script)
    code, _, errors = cli(*ARGOS, "--port", ports[0], *ENDLESS)
    assert code == 1
    assert errors.splitlines()[-1].startswith(f"error: the simulator at tcp://127.0.0.1:{ports[0]}: ")
    assert said in errors
    assert saved_actor().steps >= 15


def test_simulators_of_different_sizes_are_refused_from_python_too(ports, meanwhile):
    meanwhile(lambda counter: (counter(ports[0]).play(5), counter(ports[1], robots=3)))
    with pytest.raises(ConnectionError, match="has 3 robots of 3 observations, but the first to connect had 2 of 3"):
        train(simulator="argos", port=ports[:2], save="run", device="cpu")
    assert saved_actor().steps >= 5


@pytest.mark.parametrize("use", [["--load"], ["--eval-only", "--load"], ["--fine-tune"]], ids=" ".join)
def test_checkpoint_of_other_sizes_is_refused_with_both(cli, ports, meanwhile, use):
    meanwhile(lambda counter: (counter(ports[0]).play_episodes(1).finish(), counter(ports[1], observation_size=5)))
    cli(*ARGOS, "--port", ports[0])
    steps = Checkpoints("run").steps()
    code, _, errors = cli(*use, "run", "--port", ports[1])
    assert code == 2
    assert "trained with 2 robot(s) of 3 observations, and this task has 2 robot(s) of 5 observations." in errors
    assert (Checkpoints("run").steps(), list(Path().iterdir())) == (steps, [Path("run")])


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_signal_during_a_wait_saves_and_stops(cli, ports, meanwhile, number, code):
    def script(counter):
        counter(ports[0]).play(25)
        threading.Event().wait(0.3)
        signal.raise_signal(number)

    meanwhile(script)
    exit_code, _, errors = cli(*ARGOS, "--port", ports[0], *ENDLESS, "--simulator-timeout", PATIENCE)
    assert (exit_code, "no word" in errors) == (code, False)
    assert saved_actor().steps >= 25


def test_evaluation_borrows_whole_episodes_that_training_never_sees(cli, ports, meanwhile):
    meanwhile(lambda counter: counter(ports[0]).play())
    schedule = ["--num-steps", 70, "--eval-interval", 35, "--eval-episodes", 3]
    assert cli(*ARGOS, "--port", ports[0], *schedule)[0] == 0
    # Episodes 4 to 6 follow the one under way at step 35, and 10 to 12 the one at step 70.
    scores = [(row["step"], row["eval/success_rate"], row["eval/return"]) for row in read_metrics("run")[1:]]
    assert scores == [(35, 2 / 3, -EPISODE_TICKS), (70, 2 / 3, -EPISODE_TICKS)]
    buffer = saved_actor()._experience.buffer
    assert set(buffer.take(np.arange(len(buffer))).observation[:, 1]) == {0, 1, 2, 3, 7, 8, 9}
    assert names_in_unbroken_experience() == {0}


def test_evaluation_replaces_a_lost_episode_and_reports_what_an_experiment_allowed(cli, ports, meanwhile):
    meanwhile(lambda counter: (counter(ports[0]).play(ROWS + 4), counter(ports[0]).play_episodes(3).finish()))
    code, out, errors = cli("--simulator", "argos", "--port", ports[0], "--eval-only", "--baseline", "random")
    assert (code, "after 4 of an evaluation's 100 episodes" in errors) == (0, True)
    scores = {"eval/success_rate": 0.75, "eval/return": -EPISODE_TICKS, "eval/episodes": 4}
    assert json.loads(out).items() >= scores.items()


def test_last_evaluation_that_a_death_cut_short_is_made_up_for(cli, ports, meanwhile, skip):
    meanwhile(lambda counter: (counter(ports[0]).play(3 * ROWS + 5), skip(2)))
    assert cli(*ARGOS, "--port", ports[0], "--num-steps", 25, "--eval-episodes", 2, *IMPATIENT)[0] == 1
    assert "eval/return" not in read_metrics("run")[-1]
    meanwhile(lambda counter: counter(ports[1]).play())
    assert cli("--load", "run", "--port", ports[1])[0] == 0
    assert read_metrics("run")[-1].items() >= {"step": 25, "eval/episodes": 2}.items()
