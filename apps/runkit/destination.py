"""What `--save`, `--load` and `--overwrite` mean together."""

import logging
import os.path
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from time import strftime
from typing import Any

from pydantic import BaseModel

from runkit.config_file import read_config
from runkit.run_folder import RunFolder, check_is_run, check_writable

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Destination:
    """The run folder that an invocation writes to. A new one is named `runs/PREFIX-TIME` unless `save` names it."""

    prefix: str
    save: Path | None
    load: Path | None
    overwrite: bool

    @property
    def loads_a_run(self) -> bool:
        """False too for `--load DIR --save DIR` before DIR holds a run."""
        return self.load is not None and (self.load / "config.yaml").is_file()

    @property
    def resumes_in_place(self) -> bool:
        if self.load is None or not self.loads_a_run:
            return False
        return self.save is None or self.save.resolve() == self.load.resolve()

    @property
    def path(self) -> Path:
        """The run folder, or the folder in which a new one will be made."""
        return self.save or self.load or Path("runs")

    def check(self, *, trains: bool) -> None:
        """So that --dry-run finds a folder that is taken, and a real run does before any slow work."""
        if self.save and not self.resumes_in_place:
            RunFolder.check_available(self.save, overwrite=self.overwrite)
        elif trains:
            check_writable(self.load or Path("runs"), "save")

    def open(self) -> RunFolder:
        if self.load and self.resumes_in_place:
            return RunFolder.open(self.load)
        return RunFolder.create(self.save or self._unused_folder(), overwrite=self.overwrite)

    def store_config(self, folder: RunFolder, config: BaseModel) -> None:
        """Write it, and say which settings a resumed run changes."""
        if self.resumes_in_place:
            before = read_config(folder.path / "config.yaml").values
            for key, value in config.model_dump(mode="json").items():
                if before.get(key, value) != value:
                    logger.info("From here on %s is %s, not %s.", key, value, before[key])
        folder.write_config(config)

    def _unused_folder(self) -> Path:
        name = strftime(f"{self.prefix}-%Y%m%d-%H%M%S")
        candidates = (Path("runs", f"{name}-{number}" if number > 1 else name) for number in count(1))
        return next(path for path in candidates if not path.exists())


def resumed_config(stated: Mapping[str, Any]) -> Path | None:
    """The config file of the run that these unchecked settings load, if they load one."""
    if not stated.get("load"):
        return None
    folder = home_expanded(str(stated["load"]))
    # One command with --load DIR --save DIR both starts a run and resumes it, as job schedulers need.
    saves_there = stated.get("save") and home_expanded(str(stated["save"])).resolve() == folder.resolve()
    if saves_there and not (folder / "config.yaml").is_file():
        return None
    check_is_run(folder)
    return folder / "config.yaml"


def home_expanded(path: str | Path) -> Path:
    """No shell expands the `~` in a file's or a script's path. Path.expanduser would raise on `~no-such-user`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
