"""A reasoning-gym generator as a source of rows: endless for training, and a fixed set for evaluation."""

import logging
import time
import weakref
from collections.abc import Collection, Iterable, Iterator
from importlib.util import find_spec

from relax_core import InputError, RunError, seed_of
from relax_rollout.data.locations import GYM
from relax_rollout.data.row import Place, Row, first_repeated
from relax_rollout.gym.generator import BLOCK, ENTRY_KEY, Entry, Generator, Request, load_in_worker
from relax_rollout.rewards.outcome import Failure
from relax_rollout.rewards.pool import WorkerPool, WorkerTask

logger = logging.getLogger(__name__)

_HELD_OUT_ROWS = 200
_SECONDS_A_BLOCK = 300.0
_FRUITLESS_BLOCKS = 12
_SLOW_SECONDS_A_ROW, _SECONDS_UNTIL_WARNING = 0.25, 15.0


def refuse_training_questions(trained: Collection[str], evaluated: Iterable[str]) -> None:
    """Other options are no safeguard, since they may give the same questions."""
    generators = {location.partition("?")[0] for location in trained if location.startswith(GYM)}
    for location in evaluated:
        path, mark, options = location.partition("?")
        if path in generators and not path.endswith("/heldout"):
            raise InputError(
                f"eval_prompt_data: {location} has questions that the run trains on. "
                f"Write {path}/heldout{mark}{options}."
            )


class GymWorker:
    """The process that runs a job's generators. It starts on first use, and ends with this object."""

    def __init__(self) -> None:
        # Several generators iterate over sets of strings, whose order follows from the process's hash seed.
        self._pool = WorkerPool(1, _SECONDS_A_BLOCK, environment={"PYTHONHASHSEED": "0"})
        self._task = WorkerTask("the generator", load_in_worker)
        weakref.finalize(self, self._pool.kill_idle)

    def generate(self, location: str, request: Request) -> list[Entry]:
        result: list[Entry] | InputError | Failure = self._pool.run_blocking(self._task, request)
        if isinstance(result, InputError):
            raise InputError(f"{location}: {result}")
        if isinstance(result, Failure):  # Skipping a slow seed would make the prompts depend on the machine.
            raise RunError(f"{location}: {result}. Its options may ask for what is impossible, or too hard to make.")
        return result


class GymSource:
    def __init__(self, location: str, worker: GymWorker) -> None:
        if find_spec("reasoning_gym") is None:
            raise InputError(
                f"{location} needs the extra reasoning-gym. Install it with: pip install reasoning-gym, or in a "
                "checkout: uv sync --extra reasoning-gym"
            )
        path, _, query = location.removeprefix(GYM).partition("?")
        options = [pair.partition("=") for pair in query.split("&") if pair]
        if "/" in path.removesuffix("/heldout") or not all(equals for _, equals, _ in options) or "/heldout" in query:
            raise InputError(f"{location}: write {GYM}NAME or {GYM}NAME/heldout, and then ?OPTION=VALUE&OPTION=VALUE.")
        if repeated := first_repeated(name for name, _, _ in options):
            raise InputError(f"{location}: the option {repeated} is given twice.")
        self.held_out = path.endswith("/heldout")
        self.generator = Generator(path.removesuffix("/heldout"), tuple(sorted((n, v) for n, _, v in options)))
        self._location, self._worker = location, worker
        self._seconds, self._rows, self._warned = 0.0, 0, False

    def fresh_row(self, key: str, number: int) -> Row:
        """A training row, which `key` alone decides."""
        for block in range(_FRUITLESS_BLOCKS):
            if entries := self._generate(f"{key}/{block}", most=1):
                return self._row(entries[0], number)
        raise self._too_few("training")

    def fixed_rows(self, most: int | None) -> Iterator[Row]:
        """Distinct rows, the same in every run. A generator with few questions gives all that can be found."""
        wanted, block, fruitless = min(most or _HELD_OUT_ROWS, _HELD_OUT_ROWS), 0, 0
        seen: set[str] = set()
        while len(seen) < wanted and fruitless < _FRUITLESS_BLOCKS:
            before, block = len(seen), block + 1
            # Asking for no more than are missing saves time, but they may then all be repeats.
            for entry in self._generate(f"fixed/{block}", most=BLOCK if fruitless else wanted - before):
                if entry.question not in seen and len(seen) < wanted:
                    seen.add(entry.question)
                    yield self._row(entry, len(seen))
            fruitless = 0 if len(seen) > before else fruitless + 1
        if not seen:
            raise self._too_few("evaluation")
        if len(seen) < wanted:
            logger.warning("%s: found only %d distinct questions to evaluate on.", self._location, len(seen))

    def _generate(self, key: str, *, most: int) -> list[Entry]:
        request = Request(self.generator, seed_of(f"{self.generator.name}/{key}"), self.held_out, most)
        started = time.monotonic()
        entries = self._worker.generate(self._location, request)
        self._seconds, self._rows = self._seconds + time.monotonic() - started, self._rows + len(entries)
        if not self._warned and self._seconds > max(_SECONDS_UNTIL_WARNING, _SLOW_SECONDS_A_ROW * self._rows):
            self._warned = True
            logger.warning(
                "%s takes %.1f s to make a prompt, and the run waits for it. Easier options may be quicker.",
                *(self._location, self._seconds / max(1, self._rows)),
            )
        return entries

    def _row(self, entry: Entry, number: int) -> Row:
        columns = {"input": entry.question, "label": entry.answer, "metadata": {ENTRY_KEY: entry}}
        return Row(Place(self._location, "row", number), columns)

    def _too_few(self, purpose: str) -> InputError:
        return InputError(
            f"{self._location}: the generator has too few questions to split, and none is left for {purpose}. "
            "Widen its options."
        )
