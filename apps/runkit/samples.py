"""`samples/STEP.jsonl`: the samples of a step."""

import re
from pathlib import Path
from typing import Any

from runkit.errors import UsageError
from runkit.json_lines import read_lines

SAMPLES = "samples"
PREVIEWS = "previews"
PREVIEW_NAME = re.compile(r"[0-9a-f]{64}\.(jpg|wav)")


def sample_name(step: int) -> str:
    return f"{SAMPLES}/{step}.jsonl"


def sample_steps(folder: Path) -> list[int]:
    stems = (file.stem for file in (folder / SAMPLES).glob("*.jsonl"))
    return sorted(int(stem) for stem in stems if re.fullmatch("0|[1-9][0-9]*", stem))


def read_preview(path: str | Path, name: str) -> bytes | None:
    """What `RunFolder.write_preview` stored in the run folder at `path`, if it is still there."""
    file = Path(path) / PREVIEWS / name
    return file.read_bytes() if PREVIEW_NAME.fullmatch(name) and file.is_file() else None


def read_samples(path: str | Path, step: int) -> list[dict[str, Any]]:
    """A step's samples from the run folder at `path`. Needs no lock."""
    try:
        return read_lines(Path(path) / sample_name(step))
    except FileNotFoundError:
        raise UsageError(f"{path} has no samples for step {step}") from None
