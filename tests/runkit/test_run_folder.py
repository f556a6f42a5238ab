import math
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from run_folders import new_run, resumed_run
from runkit import UsageError, read_config, read_metrics, read_samples, resolve, write_atomically


@pytest.fixture
def run(tmp_path, schema):
    """A closed run of three steps."""
    with new_run(tmp_path / "run") as folder:
        folder.write_config(schema())
        for step in (1, 2, 10):
            folder.log(step, {"loss": step / 2})
            folder.write_samples(step, [{"step": step}])
        with folder.checkpoints.writing(2, {}):
            pass
    return folder.path


def visible_files(path):
    return sorted(str(file.relative_to(path)) for file in path.rglob("[!.]*") if file.is_file())


def tensorboard_points(path):
    return [
        (point.step, point.value) for point in EventAccumulator(str(path / "tensorboard")).Reload().Scalars("loss")
    ]


@settings(max_examples=40, deadline=None, database=None)
@given(text=st.text(), number=st.floats(allow_nan=False))
@example(text="1e3", number=3e-5)
@example(text="null", number=math.inf)
@example(text="2025-01-31", number=-math.inf)
@example(text="=", number=1e22)
@example(text="<<", number=0.0)
@example(text=" a\x85b\r\n\n", number=0.0)
def test_run_folder_config_comes_back_equal(tmp_path_factory, schema, text, number):
    config = schema(note=text, min_reward=number, save="a/b", eval_data={text: text}, reward=[{"name": text}])
    with new_run(tmp_path_factory.mktemp("run")) as folder:
        folder.write_config(config)
    assert resolve(schema, read_config(folder.path / "config.yaml")) == config


def test_run_folder_refuses_to_replace_a_run(run):
    with pytest.raises(UsageError, match=r"--load.*--overwrite.*--save"):
        new_run(run)
    resumed_run(run).close()
    assert len(read_metrics(run)) == 3


def test_run_folder_leaves_a_foreign_folder_untouched(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    for enter in (new_run, resumed_run):
        for path in (tmp_path, tmp_path / "metrics.jsonl"):
            with pytest.raises(UsageError):
                enter(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_run_folder_overwrite_spares_other_files(run):
    mine = ["checkpoints/best.txt", "notes.txt", "samples/picked.jsonl"]
    for name in [*mine, "report.html"]:
        (run / name).touch()
    new_run(run, overwrite=True).close()
    assert visible_files(run) == mine


def test_run_folder_admits_one_run_at_a_time(run):
    with resumed_run(run):
        for enter in (resumed_run, new_run, lambda path: new_run(path, overwrite=True)):
            with pytest.raises(UsageError, match="in use by another run"):
                enter(run)
        assert len(read_metrics(run)) == 3


def test_run_folder_is_usable_after_a_kill_before_the_config(run):
    code = (
        "import pathlib, runkit, signal, sys\n"
        "folder = runkit.RunFolder(pathlib.Path(sys.argv[1]))\n"
        "folder.start()\n"
        "folder.write_samples(0, [{}])\n"
        "with folder.checkpoints.writing(0, {}) as directory:\n"
        "    (directory / 'weights').touch()\n"
        "    signal.raise_signal(signal.SIGKILL)"
    )
    assert subprocess.run([sys.executable, "-c", code, run]).returncode == -signal.SIGKILL
    new_run(run).close()
    assert visible_files(run) == []


def test_run_folder_refuses_a_newer_format(run):
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("format 2", "format 3"))
    with pytest.raises(UsageError, match="format 3, newer"):
        resumed_run(run)


def test_run_folder_rewind_leaves_each_step_once(run):
    with resumed_run(run) as folder:
        folder.rewind(2)
        folder.log(3, {"loss": 7.0})
        assert [row["step"] for row in read_metrics(run)] == [1, 2, 3]
        assert tensorboard_points(run) == [(1, 0.5), (2, 1.0), (3, 7.0)]
        assert visible_files(run / "samples") == ["1.jsonl", "2.jsonl"]
        folder.rewind(None)
    assert visible_files(run) == ["checkpoints/step-000002/state.json", "config.yaml"]


def test_run_folder_log_continues_past_a_torn_line(run):
    (run / "metrics.jsonl").write_text('{"step": 1, "seconds": 5000}\n{"step": 2, "sec')
    assert len(read_metrics(run)) == 1
    with resumed_run(run) as folder:
        folder.log(2, {"loss": math.nan, "gap": math.inf})
    _, row = read_metrics(run)
    assert row.pop("seconds") >= 5000
    assert row == {"step": 2, "loss": None, "gap": None}


def test_run_folder_names_a_damaged_metrics_line(run):
    (run / "metrics.jsonl").write_text('{"step": 1, "seconds": 1}\noops\n')
    with pytest.raises(UsageError, match=r"metrics\.jsonl, line 2"):
        resumed_run(run)


def test_run_folder_samples_survive_odd_values(run):
    text = "é \\\ud83d \u2028\n"
    with resumed_run(run) as folder:
        folder.write_samples(4, iter([{"response": text, "label": Path("x"), "scores": [math.nan]}]))
    assert read_samples(run, 4) == [{"response": text, "label": "x", "scores": [None]}]
    assert len((run / "samples/4.jsonl").read_text(encoding="utf-8").splitlines()) == 1
    with pytest.raises(UsageError, match="no samples for step 5"):
        read_samples(run, 5)


def test_atomic_failure_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    write_atomically(tmp_path / "a.txt", "old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*a\.txt"):
        write_atomically(tmp_path / "a.txt", "new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
