"""Writes a run's steps to its folder and shows its progress."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from relax_app.checkpoint import Checkpoint, Identity
from relax_app.config import TrainConfig
from relax_app.data_position import DATA, DataPosition
from relax_app.sample_rows import write_samples
from relax_app.scores import best_step, eval_scores
from relax_backends import check_whole
from relax_core import Group, Metrics, RunState
from runkit import Progress, RunFolder

_SHOWN = ("rollout/reward", "train/grad_norm", "perf/step_seconds")
_SHOWN_OFFLINE = ("train/loss", "train/accuracy", *_SHOWN)


@dataclass
class FolderRecorder:
    """Implements the controller's `Recorder`. A large step's samples take seconds to write, so a thread does that."""

    folder: RunFolder
    config: TrainConfig
    identity: Identity
    progress: Progress
    mirror: Callable[[int, Metrics], None]
    data: DataPosition
    _evaluated_step: int = -1
    _saving: int | None = None
    """The last step whose save has begun. It may not be committed yet."""
    _thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "samples"))
    _writing: Future[None] | None = None

    def record(self, step: int, metrics: Metrics, groups: Sequence[Group]) -> None:
        _wait_for(self._writing)
        if step:
            samples = [sample for group in groups for sample in group.samples]
            self._writing = self._thread.submit(write_samples, self.folder, step, samples)
        self.folder.log(step, metrics)
        self.mirror(step, metrics)
        if evaluated := eval_scores(metrics):
            self._evaluated_step = step
        shown = _SHOWN_OFFLINE if self.config.is_offline else _SHOWN
        self.progress.update(step, {key: metrics[key] for key in shown if key in metrics} | evaluated)

    def wants_checkpoint(self, step: int) -> bool:
        if step % self.config.save_interval == 0 or str(step) == self.config.checkpoint:
            return True
        saved = [*filter(None, [self._saving]), *self.folder.checkpoints.steps()]
        return step == self._evaluated_step and best_step(self.folder.path, [*saved, step]) == step

    @contextmanager
    def checkpoint(self, state: RunState) -> Iterator[Path]:
        checkpoints = self.folder.checkpoints
        saved = {"ledger": asdict(state.ledger), "identity": self.identity}
        self._saving, position, samples = state.step, self.data.text_at(state), self._writing
        with checkpoints.writing(state.step, saved) as directory:
            yield directory
            _wait_for(samples)  # A resume could not add them.
            check_whole(directory, critic="critic" in self.identity)
            (directory / DATA).write_text(position)
        if self.config.keep_checkpoints:
            steps = checkpoints.steps()
            best = best_step(self.folder.path, steps)
            wanted = [step for step in steps if step == best or str(step) == self.config.checkpoint]
            checkpoints.prune(self.config.keep_checkpoints, protect=wanted)

    def rewind(self) -> tuple[RunState, Path | None]:
        _wait_for(self._writing)
        self._saving = None
        self.folder.checkpoints.check_none_lost()
        last = Checkpoint.read(self.folder.path) if self.folder.checkpoints.steps() else None
        self.folder.rewind(last.step if last else 0)
        return (last.state, last.directory) if last else (RunState(), None)

    def close(self) -> None:
        self._thread.shutdown()


def _wait_for(writing: Future[None] | None) -> None:
    if writing:
        writing.result()
