"""A checkpoint's `data.json`: where the run stands in its prompts, and where it stood when they last changed."""

import json
import logging
from dataclasses import dataclass

from relax_app.checkpoint import Checkpoint
from relax_core import RunState
from relax_rollout import ContinuedStream, PromptStream, StreamPosition

logger = logging.getLogger(__name__)

DATA = "data.json"


@dataclass(frozen=True)
class DataPosition:
    stream: PromptStream
    origin: StreamPosition | None
    batch: int

    def text_at(self, state: RunState) -> str:
        stream = ContinuedStream(self.stream, self.origin or StreamPosition())
        position = stream.position(state.step, state.ledger.issued, state.ledger.waiting, self.batch)
        return json.dumps({"position": vars(position), "origin": self.origin and vars(self.origin)})


def origin_of(checkpoint: Checkpoint, stream: PromptStream) -> StreamPosition | None:
    """Where `stream` begins in a run that goes on from this checkpoint. None if the run has had no other data."""
    file = checkpoint.directory / DATA
    stored = json.loads(file.read_bytes()) if file.is_file() else {}
    if checkpoint.identity["data"] == stream.fingerprint:
        return StreamPosition(**stored["origin"]) if stored.get("origin") else None
    if stored:
        return StreamPosition(**stored["position"])
    logger.warning("An earlier release saved %s without its rows' ids, so a new epoch begins.", checkpoint.directory)
    ledger = checkpoint.state.ledger
    return StreamPosition(step=checkpoint.step, issued=ledger.issued, waiting=ledger.waiting)
