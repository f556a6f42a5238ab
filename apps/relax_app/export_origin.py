"""`training_run.json`: which run and step an export came from."""

import hashlib
import json
from pathlib import Path

ORIGIN = "training_run.json"


def write_origin(folder: Path, run: Path, step: int) -> None:
    (folder / ORIGIN).write_text(json.dumps({"format_version": 1, "run": _run_id(run), "step": step}))


def exported_step(folder: Path, run: Path) -> int | None:
    """None unless the folder holds an export of this run."""
    try:
        origin = json.loads((folder / ORIGIN).read_bytes())
        return int(origin["step"]) if origin["run"] == _run_id(run) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _run_id(run: Path) -> str:
    """Tells apart folders of the same name, without putting a local path in a model that may be published."""
    return hashlib.sha256(bytes(run.resolve())).hexdigest()[:16]
