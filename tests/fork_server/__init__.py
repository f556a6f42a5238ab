"""Start Python subprocesses as forks of an interpreter that has already imported torch and transformers.

A test opts in with the `warm_python` fixture and then starts processes as usual, and so do those processes. Each new
interpreter hands its command line, environment, working directory and open files to the server (`client.py`), which
forks and runs the command (`server.py`). The interpreter stays as a proxy: it forwards signals to the fork and exits
as the fork does, and killing it kills the fork.

A fork is the server's child and leads a session of its own. So use a cold interpreter to test what a program imports,
or which processes are in its process tree or group. Linux only: elsewhere, every interpreter starts cold.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

HERE = Path(__file__).parent


class ForkServers(ExitStack):
    """One server for each virtual environment. An interpreter uses them if `folder` is on its PYTHONPATH."""

    def __init__(self):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="forks-")))
        shutil.copy(HERE / "client.py", self.folder / "sitecustomize.py")

    def start(self, modules, python=sys.executable, ray_modules=()):
        """Returns at once. Clients wait until `modules` are imported, and Ray's processes also get `ray_modules`."""
        if sys.platform == "linux":
            command = [python, "-P", HERE / "server.py", self.folder, " ".join(modules), " ".join(ray_modules)]
            # With this, an import that looks for a GPU does not start CUDA, which a fork could then not use.
            environment = os.environ | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
            options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": self.folder, "env": environment}
            server = self.enter_context(subprocess.Popen(command, start_new_session=True, **options))
            assert server.stdout.readline() == b"listening\n"

    def enable(self, monkeypatch):
        monkeypatch.setenv("PYTHONPATH", str(self.folder), prepend=os.pathsep)
        monkeypatch.syspath_prepend(self.folder)  # Ray's workers get their PYTHONPATH from the driver's sys.path.
        # Wait for the server's imports here, where they count towards no time-out of Ray's or of a test's.
        subprocess.run([sys.executable, "-c", ""], check=True)

    def real_pid(self, pid):
        """The id of the fork that does this process's work, or its own id if it is not a proxy."""
        with suppress(FileNotFoundError):
            return int(os.readlink(self.folder / f"proxy-{pid}"))  # noqa: PTH115
        return pid

    def with_forks(self, processes):
        """`processes`, and the forks of those that are proxies."""
        found = set(processes)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                found.add(psutil.Process(self.real_pid(process.pid)))
        return list(found)
