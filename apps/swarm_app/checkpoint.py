"""A swarm run's checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gsp_agents import Actor, Spec, TrainingLoop
from runkit import CONFIG, SavedCheckpoint, UsageError, read_config, read_metrics
from swarm_app.errors import as_usage_errors

ACTOR = "actor.safetensors"
LOOP = "loop.safetensors"


class SizeMismatchError(UsageError):
    """The policy's inputs do not suit this number of robots or observations."""


class Checkpoint(SavedCheckpoint):
    @staticmethod
    def best_step(run: Path, among: list[int]) -> int | None:
        """The step with the highest success rate. The higher return breaks a tie."""
        rows = [row for row in read_metrics(run) if row["step"] in among and row.get("eval/return") is not None]
        best = max(rows, key=lambda row: (row.get("eval/success_rate", 0), row["eval/return"]), default=None)
        return best["step"] if best else None

    def spec(self) -> Spec:
        """The sizes that it was trained with."""
        with as_usage_errors():
            return Actor.saved_spec(self.directory / ACTOR)

    def load_policy(self, actor: Actor) -> None:
        with self._loading_into(actor.spec):
            actor.restore_policy(self.directory / ACTOR)

    def load_networks(self, actor: Actor) -> None:
        try:
            with self._loading_into(actor.spec):
                actor.restore_networks(self.directory / ACTOR)
        except UsageError as error:
            if (trained := read_config(self.run / CONFIG).values["learning_scheme"]) == actor.config.learning_scheme:
                raise
            raise UsageError(f"{error} It was trained with {trained}.") from None

    def resume(self, actor: Actor, loop: TrainingLoop | None) -> None:
        """A dry run opens no external simulator, and so has no loop, but it still loads the actor."""
        with self._loading_into(actor.spec):
            if loop:
                loop.restore(self.directory / LOOP)
            actor.restore(self.directory / ACTOR)

    @contextmanager
    def _loading_into(self, spec: Spec) -> Iterator[None]:
        """Turns a failure to load into a UsageError that names any differing sizes, as a simulator may set them."""
        try:
            with as_usage_errors():
                yield
        except UsageError as error:
            saved, here = (f"{s.robots} robot(s) of {s.observation_size} observations" for s in (self.spec(), spec))
            if saved == here:
                raise
            sizes = f"It was trained with {saved}, and this task has {here}."
            if (sensed := bool(self.spec().proximity_end)) != bool(spec.proximity_end):
                whose = "its robots had a force_sensor, and these have none" if sensed else "it had no force_sensor"
                raise SizeMismatchError(f"{self.run} does not fit this task: {whose}. {sizes}") from None
            raise SizeMismatchError(f"{error} {sizes}") from None
