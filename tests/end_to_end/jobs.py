"""A small job in a folder of its own, as a user would set it up, and ways to read what it leaves."""

import json
from dataclasses import dataclass
from pathlib import Path

from relax_app.cli import main
from runkit import Checkpoints, read_metrics
from runkit.config_file import to_yaml

# Async, so that no worker process has to start.
REWARDS = """
async def digits(sample):
    return sum(map(str.isdigit, sample.response)) / max(1, len(sample.response))

async def varied(sample):
    return sum(map(ord, sample.response)) % 97 / 97
"""


@dataclass(frozen=True)
class Outcome:
    code: int
    out: str
    log: str


class Job:
    """Writes the job's files to the working directory, and runs `train-llm` in this process."""

    def __init__(self, model, capsys):
        self._capsys = capsys
        Path("my_rewards.py").write_text(REWARDS)
        write_rows("train.jsonl", [{"input": f"{word} {n}:", "label": n} for n in range(8) for word in ("ab", "Cd")])
        write_rows("heldout.jsonl", [{"input": f"{word} {n}:", "label": n} for n in (8, 9) for word in ("ad", "Cb")])
        settings = {
            "hf_checkpoint": str(model),
            "device": "cpu",
            "prompt_data": "train.jsonl",
            "custom_rm_path": "my_rewards.py:varied",
            "num_rollout": 2,
            "rollout_batch_size": 2,
            "n_samples_per_prompt": 4,
            "rollout_max_response_len": 4,
            "lr": 1e-3,
        }
        Path("job.yaml").write_text(to_yaml(settings))

    def command(self, flags):
        self._capsys.readouterr()
        code = main(flags.split())
        return Outcome(code, *self._capsys.readouterr())

    def attempt(self, flags=""):
        return self.command(f"--config job.yaml {flags}")

    def run(self, flags=""):
        return succeeded(self.attempt(flags))

    def load(self, flags):
        return succeeded(self.command(f"--load {flags}"))


def succeeded(outcome):
    assert outcome.code == 0, outcome.log
    return outcome


def assert_refused(outcome, *causes):
    assert outcome.code == 2, outcome.log
    for cause in causes:
        assert cause in outcome.log.partition("error: ")[2], outcome.log


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def checkpoint_file(run, step=None, name="model.safetensors"):
    checkpoints = Checkpoints(run)
    return checkpoints.read(step or checkpoints.steps()[-1])[0] / name


def weights(run):
    return checkpoint_file(run).read_bytes()


def seeded_metrics(run):
    """The metrics that the seed decides, which leaves out timings."""
    return [
        {key: value for key, value in row.items() if key != "seconds" and not key.startswith("perf/")}
        for row in read_metrics(run)
    ]


def column(run, key):
    return {row["step"]: row[key] for row in read_metrics(run) if key in row}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}
