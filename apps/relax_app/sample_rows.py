"""The rows of `samples/STEP.jsonl` and `evaluations/STEP.jsonl`, and the previews of media that go with them."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from relax_core import Media, Sample, previewed, sampled_values
from runkit import EVALUATIONS, RunFolder

logger = logging.getLogger(__name__)

Row = dict[str, Any]

_BRANCHES_SHOWN = 4
_PREVIEWS_PER_SAMPLE = 8


def write_samples(folder: RunFolder, step: int, samples: Sequence[Sample]) -> None:
    """Only a few rows get previews, which bounds their cost at any batch size."""
    rows = [_row(sample) for sample in samples]
    for branches in previewed(_trajectories(rows)):
        for index in branches[-_BRANCHES_SHOWN:]:
            for entry, item in zip(rows[index]["media"][:_PREVIEWS_PER_SAMPLE], samples[index].media, strict=False):
                entry["preview"] = _stored_preview(folder, item)
    folder.write_samples(step, rows)


def write_evaluation(folder: RunFolder, step: int, sets: Mapping[str, Sequence[Sample]]) -> None:
    rows = (_row(sample) | {"set": name} for name, samples in sets.items() for sample in samples)
    folder.write_samples(step, rows, EVALUATIONS)


def shown_rows(rows: Sequence[Row]) -> list[Row]:
    """The rows for the report. A trajectory with several has only its last few, each with a `branch`."""
    return [
        rows[index] | ({"branch": f"{number} of {len(branches)}"} if len(branches) > 1 else {})
        for branches in _trajectories(rows)
        for number, index in list(enumerate(branches, start=1))[-_BRANCHES_SHOWN:]
    ]


def previewed_rows(rows: Sequence[Row]) -> list[Row]:
    return [rows[branches[-1]] for branches in previewed(_trajectories(rows))]


def _trajectories(rows: Sequence[Row]) -> list[list[int]]:
    """The row numbers of each."""
    found = defaultdict(list)
    for index, row in enumerate(rows):
        found[row.get("set"), row["group"], row["trajectory"]].append(index)
    return list(found.values())


def _row(sample: Sample) -> Row:
    has_advantage = sample.trainable and sample.advantages is not None
    return {
        "prompt": sample.prompt,
        "response": sample.response,
        "label": sample.label,
        "reward": sample.reward,
        "advantage": float(sampled_values([sample], "advantages").mean()) if has_advantage else None,
        "status": "failed" if sample.reward is None and sample.error is not None else sample.status.value,
        "error": sample.error,
        "fault": sample.fault,
        **({} if sample.pair_id is None else {"side": ("chosen", "rejected")[sample.trajectory_id]}),
        "group": sample.group_id,
        "trajectory": sample.trajectory_id,
        "prompt_id": sample.prompt_id,
        "source": sample.source,
        "data_source": sample.data_source,
        "row": sample.metadata.get("row"),
        "response_length": sample.response_length,
        "versions": np.unique(sample.versions[sample.versions >= 0]).tolist(),
        "media": [{"kind": item.kind, "digest": item.digest, "tokens": len(item.positions)} for item in sample.media],
        "turns": [dict(turn) for turn in sample.turns],
        "rewards": sample.rewards,
        "reward_extras": sample.reward_extras,
        "answer": sample.answer,
        "answer_format": sample.answer_format,
    }


def _stored_preview(folder: RunFolder, item: Media) -> str | None:
    from relax_rollout import preview

    name = hashlib.sha256(item.file).hexdigest() + (".wav" if item.kind == "audio" else ".jpg")
    try:
        folder.write_preview(name, lambda: preview(item.kind, item.file))
    except Exception as error:  # A user's generate function may give any bytes, and that must not end the run.
        logger.warning("No preview of %s %s: %s", item.kind, item.digest, error)
        return None
    return name
