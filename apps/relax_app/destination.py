"""Which run folder an invocation writes to."""

from itertools import count
from pathlib import Path
from time import strftime

from relax_app.config import RunConfig
from runkit import RunFolder


def loads_a_run(config: RunConfig) -> bool:
    """False too for `--load DIR --save DIR` before DIR holds a run."""
    return config.load is not None and (config.load / "config.yaml").is_file()


def resumes_in_place(config: RunConfig) -> bool:
    if config.load is None or not loads_a_run(config):
        return False
    return config.save is None or config.save.resolve() == config.load.resolve()


def check_destination(config: RunConfig) -> None:
    """So that --dry-run finds a folder that is taken, and a real run does before it reads the data."""
    if config.save and not resumes_in_place(config):
        RunFolder.check_available(config.save, overwrite=config.overwrite)


def open_folder(config: RunConfig) -> RunFolder:
    if config.load and resumes_in_place(config):
        return RunFolder.open(config.load)
    return RunFolder.create(config.save or _unused_folder(), overwrite=config.overwrite)


def _unused_folder() -> Path:
    name = strftime("llm-%Y%m%d-%H%M%S")
    candidates = (Path("runs", f"{name}-{number}" if number > 1 else name) for number in count(1))
    return next(path for path in candidates if not path.exists())
