"""Whether a run's checkpoints and export fit on their disks."""

import os.path
import shutil
from collections import Counter
from pathlib import Path

from runkit.checkpoints import Checkpoints
from runkit.destination import Destination
from runkit.errors import UsageError


def checkpoints_at_once(saves: int, keep: int | None, *, keeps_best: bool) -> int:
    """The most checkpoints that a run holds at a time. A new one is written before an old one is removed."""
    return saves if keep is None else min(saves, keep + keeps_best + 1)


def check_disk(
    destination: Destination,
    checkpoint_bytes: int,
    count: int,
    *,
    export: tuple[Path, int] | None = None,
    start_bytes: int = 0,
) -> str:
    """The plan's "Disk" text for `count` checkpoints at once, and an export's folder and bytes.

    Refuses what will not fit. Checkpoints that the folder holds already are among the `count`.
    """
    checkpoints = Checkpoints(destination.path)
    held = checkpoints.bytes_held() if destination.resumes_in_place or destination.overwrite else 0
    to_write = checkpoint_bytes * count - held
    if count and destination.resumes_in_place:
        to_write = max(to_write, checkpoint_bytes)
    needs = [(_existing_parent(checkpoints.root), max(to_write, 0))]
    text = f"up to {_size(checkpoint_bytes * count)} for {count} checkpoint(s) of {_size(checkpoint_bytes)}"
    if start_bytes:
        needs.append((_existing_parent(destination.path), start_bytes))
        text += f", {_size(start_bytes)} for the starting weights"
    if export:
        needs.append((_existing_parent(export[0]), export[1]))
        text += f", and {_size(export[1])} for the export"
    by_disk: Counter[int] = Counter()
    for place, size in needs:
        by_disk[place.stat().st_dev] += size
    for place, _ in needs:
        needed, free = by_disk[place.stat().st_dev], shutil.disk_usage(place).free
        if needed > free:
            raise UsageError(
                f"The run needs {text}. That takes {_size(needed)} more on the disk of {place}, which has "
                f"{_size(free)} free. Make room, lower --keep-checkpoints, or save to another disk."
            )
    return f"{text}; {_size(shutil.disk_usage(needs[0][0]).free)} free"


def _existing_parent(path: Path) -> Path:
    return next(place for place in (path.absolute(), *path.absolute().parents) if os.path.exists(place))  # noqa: PTH110


def _size(count: int) -> str:
    unit, scale = next(((u, s) for u, s in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if count >= s), ("kB", 1e3))
    return f"{count / scale:,.1f} {unit}"
