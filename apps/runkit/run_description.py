"""What a run folder records about its run, written when training begins or an evaluation ends."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from runkit.destination import Destination
from runkit.run_folder import RunFolder
from runkit.saved_checkpoint import SavedCheckpoint

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunDescription:
    """The contents of a run's `config.yaml` and `plan.json`."""

    config: BaseModel
    derived: Collection[str]
    """The settings that follow from others unless they are chosen."""
    plan: Mapping[str, str]

    def store_for_training(
        self, destination: Destination, folder: RunFolder, start: SavedCheckpoint | None, *, finished: bool
    ) -> None:
        # With no step left to train, the folder keeps the settings that its weights were trained with.
        if not (finished and destination.resumes_in_place):
            destination.store_config(folder, self.config, self.derived)
            folder.write_plan(self.plan)
        logger.info("Run folder: %s%s", folder.path, f", resumed after step {start.step}" if start else "")

    def store_evaluation(
        self, folder: RunFolder, start: SavedCheckpoint | None, metrics: Mapping[str, float], **subject: Any
    ) -> None:
        """Make a new run of one row. Without a checkpoint, the settings in `subject` say what was evaluated."""
        if start:
            subject = {"load": start.run.resolve(), "checkpoint": str(start.step)}
        folder.start()
        folder.write_config(self.config.model_copy(update={"eval_only": True, **subject}), self.derived)
        folder.write_plan(self.plan)
        folder.log(start.step if start else 0, metrics)
