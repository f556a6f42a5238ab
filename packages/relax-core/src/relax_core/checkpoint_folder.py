"""The simplest `Recorder`: a folder of checkpoints, each of which also holds the metrics so far."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from relax_core.controller import RunState
from relax_core.errors import InputError
from relax_core.ledger import Ledger
from relax_core.metrics import Metrics
from relax_core.sample import Group

FORMAT_VERSION = 1
_STATE = "job.json"


class CheckpointFolder:
    """It removes no checkpoint. `identity` is the job's, and a checkpoint with another is refused."""

    def __init__(self, folder: Path, identity: Mapping[str, str | None], save_interval: int) -> None:
        if save_interval < 1:
            raise InputError(f"save_interval must be 1 or more, not {save_interval}.")
        self.metrics: dict[int, Metrics] = {}
        self._folder, self._identity, self._save_interval = folder, dict(identity), save_interval

    def record(self, step: int, metrics: Metrics, groups: Sequence[Group]) -> None:
        self.metrics[step] = metrics

    def wants_checkpoint(self, step: int) -> bool:
        return step % self._save_interval == 0

    @contextmanager
    def checkpoint(self, state: RunState) -> Iterator[Path]:
        metrics = dict(self.metrics)  # Later steps are recorded while the files are written.
        # It is written under another name, so that a kill never leaves half a checkpoint to resume from.
        with TemporaryDirectory(prefix=".partial-", dir=self._folder) as scratch:
            (directory := Path(scratch, "checkpoint")).mkdir()
            yield directory
            saved = {"format_version": FORMAT_VERSION, "identity": self._identity, "metrics": metrics}
            (directory / _STATE).write_text(json.dumps(saved | asdict(state)))
            directory.rename(self._folder / f"step-{state.step:06}")

    def rewind(self) -> tuple[RunState, Path | None]:
        self.metrics = {}
        last = max(self._folder.glob("step-[0-9]*"), key=lambda path: (len(path.name), path.name), default=None)
        if last is None:
            return RunState(), None
        try:
            saved = json.loads((last / _STATE).read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"{last} is not a checkpoint that `Job.train` can read: {error}") from None
        if saved["format_version"] > FORMAT_VERSION:
            raise InputError(f"{last} has format {saved['format_version']}, which needs a newer relax-core.")
        if changed := sorted({key for key, _ in saved["identity"].items() ^ self._identity.items()}):
            raise InputError(f"{last} was trained with other inputs ({', '.join(changed)}). Use another folder.")
        self.metrics = {int(step): metrics for step, metrics in saved["metrics"].items()}
        return RunState(saved["step"], Ledger(**saved["ledger"])), last
