import pytest

from swarm_app.cli import main

# The quickstart, cut down to a second.
QUICK = {
    "--num-steps": 400,
    "--num-worlds": 4,
    "--max-ticks": 150,
    "--warmup": 40,
    "--batch-size": 16,
    "--mem-size": 1000,
    "--log-interval": 100,
    "--eval-interval": 200,
    "--eval-episodes": 3,
    "--device": "cpu",
}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def quick():
    return [str(word) for pair in QUICK.items() for word in pair]


@pytest.fixture
def cli(capsys):
    """`cli(*words)` gives the exit code, stdout and stderr."""

    def run(*words):
        code = main([str(word) for word in words])
        return code, *capsys.readouterr()

    return run
