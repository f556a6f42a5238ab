import runpy
import subprocess
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

from c_example import compile_c_example
from swarm_zmq import EventKind, Handshake, TrainerEnd

from .peers import TIMEOUT

EXAMPLE = Path(__file__).parents[2] / "packages" / "swarm-zmq" / "example.py"


@pytest.fixture(scope="module")
def program(tmp_path_factory) -> Path:
    return compile_c_example(tmp_path_factory.mktemp("c"))


def play(
    program: Path, policy: Callable[[np.ndarray], np.ndarray], episodes: int, *host: str
) -> list[tuple[int, bool]]:
    """Each episode's ticks and outcome. Checks that the program applies the actions and scores them."""
    outcomes, ticks, expected = [], 0, None
    with TrainerEnd([0], host=host[0] if host else "127.0.0.1", timeout=TIMEOUT) as end:
        process = subprocess.Popen(
            [program, str(end.ports[0]), str(episodes), *host], stdout=subprocess.PIPE, text=True
        )
        try:
            assert end.receive()[0].kind is EventKind.HANDSHAKE
            assert end.worlds[0].handshake == Handshake(robots=2, observation_size=2, distance_scale=1)
            while state := end.receive()[0].state:
                errors = state.observations
                assert expected is None or np.allclose(errors, expected, atol=1e-5)
                assert np.allclose(state.rewards, -abs(errors).sum(1))
                end.reply(0, np.c_[policy(errors), np.zeros(2)])
                if state.episode_done:
                    outcomes.append((ticks, state.reached_goal))
                ticks, expected = (0, None) if state.episode_done else (ticks + 1, errors - policy(errors))
            assert end.worlds[0].finished
            output, _ = process.communicate(timeout=TIMEOUT)
        finally:
            process.kill()
            process.wait()
    assert process.returncode == 0
    assert output == f"{sum(reached for _, reached in outcomes)} of {episodes} episodes reached the goal\n"
    return outcomes


def test_c_example_is_solved_by_steering_to_the_targets(program):
    outcomes = play(program, lambda errors: 0.1 * np.sign(errors), 20)
    assert len(outcomes) == 20
    assert all(reached and ticks <= 9 for ticks, reached in outcomes)


def test_c_example_times_out_when_steered_away(program):
    assert play(program, lambda errors: -0.2 * np.sign(errors), 3) == [(40, False)] * 3


def test_c_example_connects_to_the_host_it_is_given(program):
    assert len(play(program, np.zeros_like, 1, "127.0.0.2")) == 1


def test_c_example_names_a_reply_of_the_wrong_size(program, peers):
    trainer, port = peers.trainer()
    with subprocess.Popen([program, str(port), "1"], stderr=subprocess.PIPE, text=True) as process:
        try:
            for _ in range(2):
                trainer.recv_multipart()
                trainer.send(b"ok")
            _, errors = process.communicate(timeout=TIMEOUT)
        finally:
            process.kill()
    assert (process.returncode, errors) == (1, f"tcp://127.0.0.1:{port}: the reply has 2 bytes, expected 24\n")


@pytest.mark.parametrize("arguments", ["", "{port}", "0 1", "65536 1", "{port} 0", "{port} 1x"])
def test_c_example_refuses_bad_arguments(program, vacant_port, arguments):
    command = [program, *arguments.format(port=vacant_port).split()]
    run = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert (run.returncode, run.stderr) == (2, f"usage: {program} PORT EPISODES [HOST]\n")


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
@pytest.mark.parametrize("missing", ["compiler", "libzmq"])
def test_c_example_without_its_tools_skips_except_in_ci(tmp_path, monkeypatch, missing, ci, outcome):
    if missing == "compiler":
        monkeypatch.setenv("PATH", str(tmp_path))
    else:
        (tmp_path / "zmq.h").write_text("#error not installed\n")
        monkeypatch.setenv("CPATH", str(tmp_path))
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="needs a C compiler") as raised:
        compile_c_example(tmp_path)
    assert raised.type is outcome


def test_python_example_reaches_every_goal(capsys):
    runpy.run_path(str(EXAMPLE))
    assert capsys.readouterr().out == "5 of 5 episodes reached the goal\n"
