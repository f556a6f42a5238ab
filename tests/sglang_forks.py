"""Start SGLang servers by forking, since each of a server's three processes would spend 12 s on the same imports.

This file runs in SGLang's interpreter, in one of two ways:

- `sglang_forks.py ARGUMENTS` acts as `python ARGUMENTS`, except that the server forks its workers.
- `sglang_forks.py --listen FD` imports SGLang once, and forks a whole server for each request on that socket.
"""

import gc
import json
import multiprocessing
import os
import runpy
import socket
import sys
import traceback
from importlib import import_module
from pathlib import Path


def import_sglang():
    gc.disable()
    for module in ("launch_server", "srt.entrypoints.http_server", "srt.managers.scheduler"):
        import_module(f"sglang.{module}")
    gc.freeze()
    gc.enable()


def run(arguments):
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
        return
    sys.argv, sys.path[0] = arguments, str(Path(arguments[0]).parent)
    # A spawned worker would import the launcher under this name, which installs our sampler.
    runpy.run_path(arguments[0], run_name="__mp_main__")
    runpy.run_path(arguments[0], run_name="__main__")


def listen(requests):
    import_module("sglang.srt.models.registry")
    # It finds the process title through the original environment, which each server replaces.
    import_module("setproctitle").getproctitle()
    gc.freeze()
    while True:
        message, descriptors, *_ = socket.recv_fds(requests, 1 << 20, 3)
        if not message:
            return
        if not os.fork():
            requests.close()
            supervise(json.loads(message), *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def supervise(command, stdin, log, report):
    """Start the server in a session of its own, and write its pid and later its exit code to `report`."""
    if pid := os.fork():
        os.write(report, b"%d\n" % pid)
        os.write(report, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.setsid()
    os.close(report)
    for source, target in ((stdin, 0), (log, 1), (log, 2)):
        os.dup2(source, target)
    os.environ.clear()
    os.environ.update(command["environment"])
    try:
        run(command["arguments"])
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    import_sglang()
    if sys.argv[1] == "--listen":
        listen(socket.socket(fileno=int(sys.argv[2])))
    else:
        run(sys.argv[1:])
