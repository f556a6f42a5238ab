"""`server.py FOLDER MODULES RAY_MODULES` imports modules, then forks for each client until its input closes.

Ray reads its settings from the environment when it is imported. So the first server does not import it, and for each
combination of settings that a client brings, it forks another server that imports RAY_MODULES with them.
"""

import ctypes
import fcntl
import gc
import importlib
import io
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import types
from contextlib import suppress
from pathlib import Path

READ_AT_IMPORT = ("HF_", "TRANSFORMERS_", "TRITON_", "OMP_", "MKL_", "LANG", "LC_", "PYTHONHASH", "PYTHONIO")
"""A client whose variables with these prefixes differ from the server's starts cold."""

RAY_SETTINGS = ("RAY_", "TQ_")
NOT_RAY_SETTINGS = ("RAY_AUTH_TOKEN", "RAY_JOB_ID", "RAY_NODE_ID", "RAY_RAYLET_PID")
"""These differ between clusters, and Ray reads them only once it runs."""

FIRST_SPARE_FILE = 512
PR_SET_PDEATHSIG = 1
SYS_PIDFD_OPEN = 434
"""conda's Python has no `os.pidfd_open`."""
FIRST_ENVIRONMENT = dict(os.environ)
libc = ctypes.CDLL(None, use_errno=True)


def read_at_import(environment):
    return {name: value for name, value in environment.items() if name.startswith(READ_AT_IMPORT)}


def ray_settings(environment):
    names = [name for name in environment if name.startswith(RAY_SETTINGS) and name not in NOT_RAY_SETTINGS]
    return frozenset((name, environment[name]) for name in names)


def program_of(command):
    """The command line after the interpreter's options, or None if a fork could not honour it."""
    program = command[1:]
    while program and program[0] in ("-P", "-u"):
        del program[0]
    return program if program and (program[0] in ("-c", "-m") or not program[0].startswith("-")) else None


class Server:
    def __init__(self, address, modules, ray_modules=()):
        self.address, self.modules, self.ray_modules = address, modules, ray_modules
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.listener.bind(str(address))
        self.listener.listen()
        self.forks = {}  # A fork's id, client and link, by a descriptor that is readable once it has exited.
        self.ray_servers = {}

    def serve(self):
        """Returns only in a fork, with the client's request and its open files."""
        gc.disable()
        for module in self.modules:
            with suppress(ModuleNotFoundError):  # It belongs to an extra that is not installed.
                importlib.import_module(module)
        gc.freeze()  # A collection in a fork would write to every object, and so copy every page.
        gc.enable()
        sys.stdout.flush()
        while True:
            clients = {client: pid for pid, client, _ in self.forks.values() if client.fileno() >= 0}
            ready = select.select([sys.stdin, self.listener, *self.forks, *clients], [], [])[0]
            if sys.stdin in ready:
                os._exit(0)
            for client in clients.keys() & ready:  # A client sends nothing after its request, so it has died.
                os.kill(clients[client], signal.SIGKILL)
                client.close()
            for exited in self.forks.keys() & ready:
                self._reap(exited)
            if self.listener in ready and (job := self._accept()):
                return job

    def _accept(self):
        client = self.listener.accept()[0]
        message, files, _, _ = socket.recv_fds(client, 1 << 20, 250)
        request = marshal.loads(message) if message else None
        if not request or not can_fork(request):
            close(client, *files)
        elif self.ray_modules and (settings := ray_settings(request["environment"])):
            close(*files)
            if settings not in self.ray_servers:
                address = self.ray_servers[settings] = Path(f"{self.address}-{len(self.ray_servers)}")
                server = Server(address, self.ray_modules)
                if not self._fork(client):
                    os.environ.update(settings)
                    return server.serve()
                server.listener.close()
            with client, suppress(OSError):
                client.send(bytes(self.ray_servers[settings]))
        elif pid := self._fork(client):
            close(*files)
            (link := self.address.with_name(f"proxy-{request['pid']}")).symlink_to(str(pid))
            self.forks[libc.syscall(SYS_PIDFD_OPEN, pid, 0)] = pid, client, link
            with suppress(OSError):
                client.send(b"%d" % pid)
        else:
            return request, files
        return None

    def _fork(self, client):
        if not (pid := os.fork()):
            libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            close(self.listener, client, *self.forks, *(other for _, other, _ in self.forks.values()))
        return pid

    def _reap(self, exited):
        pid, client, link = self.forks.pop(exited)
        os.close(exited)
        link.unlink()
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with client, suppress(OSError):
            client.send(b"%d" % code)


def can_fork(request):
    variables = read_at_import(request["environment"])
    return program_of(request["command"]) and variables in map(read_at_import, (FIRST_ENVIRONMENT, os.environ))


def close(*files):
    for file in files:
        os.close(file) if isinstance(file, int) else file.close()


def join_namespaces(pid):
    for kind in ("net", "mnt"):
        theirs = Path(f"/proc/{pid}/ns/{kind}")
        if theirs.readlink() != Path(f"/proc/self/ns/{kind}").readlink():
            with theirs.open("rb") as namespace:
                if libc.setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot join {theirs}")


def take_files(numbers, files, unbuffered):
    """Give each of the client's files the number that it had there."""
    spare = [fcntl.fcntl(file, fcntl.F_DUPFD, FIRST_SPARE_FILE) for file in files]
    close(*files)
    for number, file in zip(numbers, spare, strict=True):
        os.dup2(file, number)
        os.close(file)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old, direct = getattr(sys, name), unbuffered and number > 0
        binary = open(number, old.mode + "b", buffering=0 if direct else -1, closefd=False)  # noqa: SIM115
        by_line = name == "stderr" or binary.isatty()
        stream = io.TextIOWrapper(binary, old.encoding, old.errors, line_buffering=by_line, write_through=direct)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def become(request, files):
    """Make this fork look like the client's interpreter."""
    os.setsid()
    take_files(request["files"], files, request["unbuffered"])
    join_namespaces(request["pid"])
    os.chdir(request["directory"])
    set_by_imports = dict(os.environ.items() - FIRST_ENVIRONMENT.items())
    os.environ.clear()
    os.environ.update(set_by_imports | request["environment"])
    for number in range(1, 32):
        if number in request["ignored"]:
            signal.signal(number, signal.SIG_IGN)
        elif signal.getsignal(number) == signal.SIG_IGN:  # The server inherited that, from nohup for example.
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])
    sys.executable, sys.orig_argv, sys.path[:] = request["executable"], request["command"], request["path"]
    tempfile.tempdir = None
    # Python reseeds its own generator after a fork, but these libraries do not.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def run(program, safe_path):
    kind, *arguments = program
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if not safe_path:
        sys.path.insert(0, {"-c": "", "-m": str(Path.cwd())}.get(kind, str(Path(kind).resolve().parent)))
    if kind == "-m":
        sys.argv = [kind, *arguments[1:]]
        runpy._run_module_as_main(arguments[0])
    elif kind == "-c":
        sys.argv = [kind, *arguments[1:]]
        exec(compile(arguments[0], "<string>", "exec"), vars(main))
    else:
        sys.argv, main.__file__ = program, str(Path(kind).absolute())
        exec(compile(Path(kind).read_bytes(), main.__file__, "exec"), vars(main))


def main(folder, modules, ray_modules):
    server = Server(Path(folder, f"server-{Path(sys.prefix).stat().st_ino}"), modules.split(), ray_modules.split())
    print("listening", flush=True)
    os.dup2(2, 1)
    request, files = server.serve()
    become(request, files)
    run(program_of(request["command"]), request["safe_path"])


if __name__ == "__main__":
    main(*sys.argv[1:])
