import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from folder_contents import everything_in, put_own_files
from run_folders import resumed_run
from runkit import (
    Checkpoints,
    Destination,
    UsageError,
    check_disk,
    checkpoints_at_once,
    read_metrics,
    resumed_config,
    write_report,
)
from runkit.manifest import MANIFEST


def train(schema, folder, steps, *, load=False, overwrite=False, saves=True):
    """What both apps do with their folder."""
    destination = Destination("test", folder, folder if load else None, overwrite)
    destination.check(trains=True)
    start = max(Checkpoints(folder).steps()) if destination.has_checkpoint() else None
    destination.check_room(start, steps, samples=True)
    with destination.hold(start) as run:
        destination.begin(run, start)
        destination.store_config(run, schema())
        run.write_plan({"Task": "a test"})
        for step in range((start or 0) + 1, steps + 1):
            run.write_samples(step, [{"prompt": "p", "response": "r", "trajectory": 0}])
            run.log(step, {"loss": 1 / step})
            if saves:
                with run.checkpoints.writing(step, {}) as directory:
                    (directory / "weights").write_bytes(bytes(1000))
                run.checkpoints.prune(1)
        if saves:
            write_report(folder / "report.html", title="run", summary={})


@pytest.fixture
def run(schema, tmp_path):
    train(schema, tmp_path / "run", 2)
    return tmp_path / "run"


@contextmanager
def refused(folder, message):
    before = everything_in(folder)
    with pytest.raises(UsageError, match=message):
        yield
    assert everything_in(folder) == before


@pytest.mark.parametrize("load", [False, True])
@pytest.mark.parametrize(
    "name",
    ["config.yaml", "metrics.jsonl", "plan.json", "report.html", "samples/2.jsonl", "checkpoints/step-000001/a.pt"],
)
def test_destination_refuses_to_replace_a_users_file_even_with_overwrite(schema, tmp_path, name, load):
    put_own_files(tmp_path, name)
    with refused(tmp_path, f"{name.removesuffix('/a.pt')} was not written by a run"):
        train(schema, tmp_path, 2, load=load, overwrite=True)


@pytest.mark.parametrize("keeps_manifest", [True, False])
def test_destination_spares_a_users_files_through_a_runs_whole_life(schema, tmp_path, keeps_manifest):
    names = ["samples/2024.jsonl", "checkpoints/step-000900/state.json", "checkpoints/last.ckpt", "status.json"]
    are_there = put_own_files(tmp_path, *names, "tensorboard/events.out.tfevents.1.host", "trace.json")
    with refused(tmp_path, "holds other files"):
        train(schema, tmp_path, 2, load=True)
    for steps, flags in ((2, {"overwrite": True}), (4, {"load": True}), (1, {"overwrite": True})):
        train(schema, tmp_path, steps, **flags)
        assert (are_there(), Checkpoints(tmp_path).steps(), len(read_metrics(tmp_path))) == (True, [steps], steps)
        if not keeps_manifest:
            (tmp_path / MANIFEST).unlink()
    assert sorted(file.name for file in (tmp_path / "samples").iterdir()) == ["1.jsonl", "2024.jsonl"]


def test_destination_takes_no_copy_of_a_config_for_a_run(schema, run, tmp_path):
    put_own_files(project := tmp_path / "project", "metrics.jsonl")
    shutil.copy(run / "config.yaml", project)
    with refused(project, "not a run folder"):
        resumed_config({"load": project})
    with refused(project, "was not written by a run"):
        train(schema, project, 2, load=True, overwrite=True)


def test_destination_forgets_a_run_whose_visible_files_were_deleted(schema, run):
    for path in run.glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    put_own_files(run, "config.yaml", "metrics.jsonl")
    with refused(run, "was not written by a run"):
        train(schema, run, 1, load=True, overwrite=True)
    for name in ("config.yaml", "metrics.jsonl"):
        (run / name).unlink()
    train(schema, run, 1)


def test_destination_knows_a_report_by_its_content(schema, run):
    train(schema, run, 3, load=True)
    put_own_files(run, "report.html")
    with refused(run, "report.html was not written"):
        train(schema, run, 1, overwrite=True)


def test_destination_keeps_a_run_that_lost_its_config(schema, run):
    (run / "config.yaml").unlink()
    with refused(run, "already holds a run"):
        train(schema, run, 3, load=True)


@pytest.mark.parametrize("keeps_manifest", [True, False])
@pytest.mark.parametrize("loss", ["deleted", "emptied", "unmounted"])
def test_destination_refuses_a_run_whose_checkpoints_are_gone(schema, run, loss, keeps_manifest):
    shutil.rmtree(run / "checkpoints")
    if loss == "emptied":
        (run / "checkpoints").mkdir()
    if loss == "unmounted":
        (run / "checkpoints").symlink_to(run.parent / "disk")
    if not keeps_manifest:
        (run / MANIFEST).unlink()
    with refused(run, "links to .*disk" if loss == "unmounted" else "lost the run's checkpoints"):
        train(schema, run, 3, load=True)


def test_destination_restarts_a_run_that_was_killed_before_its_first_checkpoint(schema, tmp_path):
    train(schema, tmp_path, 2, saves=False)
    train(schema, tmp_path, 3, load=True)
    assert [row["step"] for row in read_metrics(tmp_path)] == [1, 2, 3]


def test_destination_overwrites_a_linked_checkpoint_but_not_its_files(schema, run, tmp_path):
    (link := run / "checkpoints/step-000002").rename(tmp_path / "disk")
    link.symlink_to(tmp_path / "disk")
    before = everything_in(tmp_path / "disk")
    train(schema, run, 2, overwrite=True)
    assert (link.is_symlink(), everything_in(tmp_path / "disk")) == (False, before)


def test_destination_leaves_no_trace_of_a_command_that_never_began(tmp_path):
    Destination("test", tmp_path / "runs/new", None, False).hold().close()
    assert not everything_in(tmp_path)


def test_destination_check_finds_a_folder_in_use(run):
    with resumed_run(run), refused(run, "in use by another run"):
        Destination("test", None, run, False).check(trains=True)


def test_destination_survives_a_torn_manifest_and_names_a_damaged_one(schema, run):
    with (run / MANIFEST).open("a") as file:
        file.write('{"wrote": ["sam')
    train(schema, run, 3, load=True)
    with (run / MANIFEST).open("a") as file:
        file.write('{"wrote": ["../outside"]}\n')
    with refused(run, "manifest.jsonl is damaged"):
        train(schema, run, 1, overwrite=True)


def test_report_replaces_only_a_report(tmp_path):
    for _ in range(2):
        write_report(tmp_path / "comparison.html", title="runs", summary={})
    put_own_files(tmp_path, "index.html")
    with refused(tmp_path, "index.html is not a report"):
        write_report(tmp_path / "index.html", title="runs", summary={})


def test_disk_refuses_what_will_not_fit_and_counts_what_is_there(run, tmp_path, monkeypatch):
    assert [checkpoints_at_once(94, keep, keeps_best=True) for keep in (3, None, 100)] == [5, 94, 94]
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=2500))
    new, resumed = Destination("test", tmp_path / "new", None, False), Destination("test", None, run, False)
    assert check_disk(new, 1000, 2) == "up to 2.0 kB for 2 checkpoint(s) of 1.0 kB; 2.5 kB free"
    assert check_disk(resumed, 1000, 3)
    for count, export in ((3, None), (2, (tmp_path / "out", 1000))):
        with pytest.raises(UsageError, match=r"3\.0 kB more.*2\.5 kB free"):
            check_disk(new, 1000, count, export=export)
