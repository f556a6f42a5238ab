"""Run folders for tests, opened by the same steps as the apps take."""

from contextlib import ExitStack
from pathlib import Path

from runkit import Destination, RunFolder, check_is_run, check_writable


def new_run(path, *, overwrite=False):
    destination = Destination("test", Path(path), None, overwrite)
    check_writable(Path(path), "save")
    folder = destination.hold()
    destination.begin(folder)
    return folder


def resumed_run(path):
    """Unlike the apps' resume, it keeps the steps after the last checkpoint."""
    check_is_run(Path(path))
    with ExitStack() as on_failure:
        folder = on_failure.enter_context(RunFolder(Path(path)))
        folder.resume()
        on_failure.pop_all()
    return folder
