"""Reading what a run has saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import TypeAdapter

from gsp_agents import Spec, storage
from runkit import SavedCheckpoint, UsageError, read_metrics

ACTOR = "actor.safetensors"
LOOP = "loop.safetensors"


class OtherSizes(UsageError):
    """The policy's inputs do not suit this number of robots or observations."""


class Checkpoint(SavedCheckpoint):
    @staticmethod
    def best_step(run: Path, among: list[int]) -> int | None:
        return best_step(run, among)

    def spec(self) -> Spec:
        """The sizes that it was trained with."""
        with refusals_as_mistakes():
            header, _ = storage.read(self.directory / ACTOR, "actor", only=())
            return TypeAdapter(Spec).validate_python(header["spec"])

    @contextmanager
    def loading_into(self, spec: Spec) -> Iterator[None]:
        """A refusal is a mistake. It names any sizes that differ, which a simulator may have chosen."""
        try:
            with refusals_as_mistakes():
                yield
        except UsageError as error:
            saved, here = (f"{s.robots} robot(s) of {s.observation_size} observations" for s in (self.spec(), spec))
            if saved == here:
                raise
            raise OtherSizes(f"{error} It was trained with {saved}, and this task has {here}.") from None


def best_step(run: Path, among: list[int]) -> int | None:
    """The one of these steps with the highest success rate and, among those, the highest return."""
    rows = [row for row in read_metrics(run) if row["step"] in among and row.get("eval/return") is not None]
    return max(rows, key=lambda row: (row.get("eval/success_rate", 0), row["eval/return"]))["step"] if rows else None


@contextmanager
def refusals_as_mistakes() -> Iterator[None]:
    """The packages refuse unfit settings and files with a ValueError, and a missing extra with its command."""
    try:
        yield
    except (ValueError, ModuleNotFoundError) as error:
        raise UsageError(str(error)) from None
