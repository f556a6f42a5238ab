"""Writes a run's steps to its folder and shows its progress."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from relax_app.config import RunConfig
from relax_app.sample_rows import write_samples
from relax_app.saved_run import Checkpoint, Identity, stored_state
from relax_app.scores import best_step, eval_rewards
from relax_backends import check_whole
from relax_core import Group, Metrics, RunState
from runkit import Progress, RunFolder

_SHOWN = ("rollout/reward", "train/grad_norm", "perf/step_seconds")


class FolderRecorder:
    """Implements the controller's `Recorder`."""

    def __init__(
        self,
        folder: RunFolder,
        config: RunConfig,
        identity: Identity,
        progress: Progress,
        mirror: Callable[[int, Metrics], None],
    ) -> None:
        self._mirror = mirror
        self._folder = folder
        self._config = config
        self._identity = identity
        self._progress = progress
        self._evaluated_step = -1

    def record(self, step: int, metrics: Metrics, groups: Sequence[Group]) -> None:
        if step:
            write_samples(self._folder, step, [sample for group in groups for sample in group.samples])
        self._folder.log(step, metrics)
        self._mirror(step, metrics)
        if evaluated := eval_rewards(metrics):
            self._evaluated_step = step
        self._progress.update(step, {key: metrics[key] for key in _SHOWN if key in metrics} | evaluated)

    def wants_checkpoint(self, step: int) -> bool:
        if step % self._config.save_interval == 0 or str(step) == self._config.checkpoint:
            return True
        saved = self._folder.checkpoints.steps()
        return step == self._evaluated_step and best_step(self._folder.path, [*saved, step]) == step

    @contextmanager
    def checkpoint(self, state: RunState) -> Iterator[Path]:
        checkpoints = self._folder.checkpoints
        with checkpoints.writing(state.step, stored_state(state, self._identity)) as directory:
            yield directory
            check_whole(directory, critic="critic" in self._identity)
        if self._config.keep_checkpoints:
            steps = checkpoints.steps()
            best = best_step(self._folder.path, steps)
            wanted = [step for step in steps if step == best or str(step) == self._config.checkpoint]
            checkpoints.prune(self._config.keep_checkpoints, protect=wanted)

    def rewind(self) -> tuple[RunState, Path | None]:
        self._folder.checkpoints.check_none_lost()
        last = Checkpoint.read(self._folder.path) if self._folder.checkpoints.steps() else None
        self._folder.rewind(last.state.step if last else 0)
        return (last.state, last.directory) if last else (RunState(), None)
