"""Saves that are written while the next steps train."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, replace
from shutil import rmtree

import numpy as np
import pytest

from relax_core import ServiceLostError
from relax_core.checkpoint_folder import CheckpointFolder
from relax_core.controller import RunState
from relax_core.health import HealthMonitor

from . import fakes


@dataclass
class Snapshot:
    logits: np.ndarray
    before_writing: object
    nbytes = 16

    def on_host(self):
        return replace(self, logits=self.logits.copy())

    def write(self, directory):
        self.before_writing(directory)
        directory.mkdir(exist_ok=True)
        np.save(directory / "logits.npy", self.logits)


class Run(fakes.Run):
    """Step 1 is saved, and its files are not written until `release` is set, as step `release_at` is recorded."""

    def __init__(self, folder, release_at=3, **settings):
        super().__init__(folder, reward=lambda s: (s.tokens == 0).sum(), n_samples_per_prompt=4, **settings)
        self.save_at, self.release, self.release_at = (1,), threading.Event(), release_at
        self.weights, self.writers, self.held, self.error = {}, [], 1, None
        for trainer in (self.trainer, self.critic):
            trainer.snapshot = lambda t=trainer: Snapshot(t.logits.detach().numpy(), self.before_writing)

    def before_writing(self, directory):
        self.writers.append(threading.current_thread().name.partition("_")[0])
        if str(self.held) not in directory.parts[-2:]:
            return
        assert self.release.wait(30)
        if error := self.error:
            self.error = None
            raise error

    def record(self, step, metrics, groups):
        super().record(step, metrics, groups)
        self.weights[step] = [each.logits.detach().numpy().copy() for each in (self.trainer, self.critic)]
        if step == self.release_at:
            self.saved_at_release = list(self.saved)
            self.release.set()

    @contextmanager
    def checkpoint(self, state):
        try:
            with super().checkpoint(state) as directory:
                yield directory
        except BaseException:
            rmtree(directory)
            raise

    def steps_saved(self):
        assert sorted(int(path.name) for path in self.folder.iterdir()) == [state.step for state in self.saved]
        return [state.step for state in self.saved]


class Unprobed(HealthMonitor):
    """Only a service that the test fails is lost."""

    async def _round(self, services):
        pass


@pytest.fixture(autouse=True)
def room(monkeypatch):
    monkeypatch.setattr(fakes.FakeModels, "spare_host_memory", lambda _: 16, raising=False)


def test_saves_let_later_steps_train_and_commit_the_state_of_their_own_step(tmp_path):
    run = Run(tmp_path, advantage_estimator="ppo")
    run.train(4)
    assert (run.saved_at_release, run.steps_saved(), run.writers) == ([], [1, 4], ["save", "save"])
    assert run.saved[0].ledger.trained == 2
    for index, folder in enumerate([tmp_path / "1", tmp_path / "1" / "critic"]):
        np.testing.assert_array_equal(np.load(folder / "logits.npy"), run.weights[1][index])
        assert (run.weights[1][index] != run.weights[3][index]).any()


def test_saves_are_committed_in_order_and_before_a_stop_returns(tmp_path):
    run = Run(tmp_path, release_at=2)
    run.save_at = (1, 2)
    run.stop_during(group_id=4)
    assert run.train(9).step == 2
    assert run.steps_saved() == [1, 2]


def test_saves_that_fail_end_the_run_and_leave_no_files(tmp_path):
    run = Run(tmp_path, release_at=2)
    run.save_at, run.error = (1, 3), OSError("disk full")
    with pytest.raises(OSError, match="disk full"):
        run.train(9)
    assert max(run.rows) <= 3
    assert 1 not in run.steps_saved()


def test_saves_under_way_are_committed_when_training_fails(tmp_path):
    def fail(*_):
        run.release.set()
        raise MemoryError

    run = Run(tmp_path)
    step = run.trainer.step
    run.trainer.step = lambda *args: (fail if run.rows else step)(*args)
    with pytest.raises(MemoryError):
        run.train(3)
    assert run.steps_saved() == [1]


def test_saves_cut_short_by_a_lost_trainer_go_back_to_the_checkpoint_before(tmp_path):
    def record(step, metrics, groups):
        Run.record(run, step, metrics, groups)
        recorded.append(step)
        if recorded == [1, 2, 3, 4, 5]:
            run.error = lost = ServiceLostError("killed", ("actor",))
            run.services["actor"].fail(lost)
            run.release.set()

    (tmp_path / "lost").mkdir()
    (tmp_path / "unbroken").mkdir()
    run, recorded = Run(tmp_path / "lost", None, health=Unprobed(timeout=30, max_restarts=1)), []
    run.record, run.save_at, run.held = record, (1, 4), 4
    unbroken = Run(tmp_path / "unbroken")
    assert run.train(6) == unbroken.train(6)
    assert (recorded, run.steps_saved()) == ([1, 2, 3, 4, 5, 2, 3, 4, 5, 6], [1, 4, 6])
    np.testing.assert_array_equal(run.weights[6], unbroken.weights[6])


def test_saves_make_no_copy_where_there_is_no_room(tmp_path, monkeypatch):
    monkeypatch.setattr(fakes.FakeModels, "spare_host_memory", lambda _: 15)
    monkeypatch.setattr(Snapshot, "on_host", None)
    run = Run(tmp_path, release_at=1)
    run.train(2)
    assert (run.writers, run.steps_saved()) == (["device"], [1, 2])
    np.testing.assert_array_equal(np.load(tmp_path / "1" / "logits.npy"), run.weights[1][0])


def test_saves_call_the_save_of_a_subclass_that_inherits_a_snapshot(tmp_path):
    class Base(fakes.FakeTrainer):
        def snapshot(self):
            pytest.fail("It would leave the subclass's file out")

    class Own(Base):
        def save(self, directory):
            (directory / "own").touch()

    run = fakes.Run(tmp_path)
    run.save_at, run.trainer.__class__ = (1,), Own
    run.train(2)
    assert (tmp_path / "1" / "own").exists()


def test_saves_of_a_checkpoint_folder_hold_no_later_metrics(tmp_path):
    folder = CheckpointFolder(tmp_path, {}, 1)
    folder.record(1, {"reward": 1}, [])
    with folder.checkpoint(RunState(1)):
        folder.record(2, {"reward": 2}, [])
    folder.rewind()
    assert list(folder.metrics) == [1]
