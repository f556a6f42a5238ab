"""`server.py FOLDER MODULE...` imports the modules, then forks for each client until its standard input closes."""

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

FIRST_SPARE_FILE = 512
PR_SET_PDEATHSIG = 1
libc = ctypes.CDLL(None, use_errno=True)


def read_at_import(environment):
    return {name: value for name, value in environment.items() if name.startswith(READ_AT_IMPORT)}


def program_of(command):
    """The command line after the interpreter's options, or None if a fork could not honour it."""
    program = command[1:]
    while program and program[0] in ("-P", "-u"):
        del program[0]
    return program if program and (program[0] in ("-c", "-m") or not program[0].startswith("-")) else None


def serve(listener, folder, environments):
    """In each fork, returns the client's request and its open files. The server itself never returns."""
    running = {}  # For each fork, by a descriptor that is readable once it has exited: its id, client and link.
    while True:
        clients = {client: pid for pid, client, _ in running.values() if client.fileno() >= 0}
        ready = select.select([sys.stdin, listener, *running, *clients], [], [])[0]
        if sys.stdin in ready:
            os._exit(0)
        for client in clients.keys() & ready:  # A client sends nothing after its request, so it has died.
            os.kill(clients[client], signal.SIGKILL)
            client.close()
        for exited in running.keys() & ready:
            pid, client, link = running.pop(exited)
            os.close(exited)
            link.unlink()
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            with client, suppress(OSError):
                client.send(b"%d" % code)
        if listener not in ready:
            continue
        client = listener.accept()[0]
        message, files, _, _ = socket.recv_fds(client, 1 << 20, 250)
        request = marshal.loads(message) if message else None
        if request and program_of(request["command"]) and read_at_import(request["environment"]) in environments:
            if not (pid := os.fork()):
                for inherited in (listener, client, *clients):
                    inherited.close()
                for exited in running:
                    os.close(exited)
                return request, files
            (link := folder / f"proxy-{request['pid']}").symlink_to(str(pid))
            running[os.pidfd_open(pid)] = pid, client, link
            with suppress(OSError):
                client.send(b"%d" % pid)
        else:
            client.close()
        for file in files:
            os.close(file)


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
    for file in files:
        os.close(file)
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


def become(request, files, set_by_imports):
    """Make this fork look like the client's interpreter."""
    libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    os.setsid()
    take_files(request["files"], files, request["unbuffered"])
    join_namespaces(request["pid"])
    os.chdir(request["directory"])
    os.environ.clear()
    os.environ.update(set_by_imports | request["environment"])
    for number in request["ignored"]:
        signal.signal(number, signal.SIG_IGN)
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


def main(folder, *modules):
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(f"{folder}/server-{Path(sys.prefix).stat().st_ino}")
    listener.listen()
    print("listening", flush=True)
    os.dup2(2, 1)

    before = dict(os.environ)
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # A collection in a fork would write to every object, and so copy every page.
    gc.enable()
    sys.stdout.flush()
    set_by_imports = dict(os.environ.items() - before.items())

    request, files = serve(listener, Path(folder), [read_at_import(before), read_at_import(os.environ)])
    become(request, files, set_by_imports)
    run(program_of(request["command"]), request["safe_path"])


if __name__ == "__main__":
    main(*sys.argv[1:])
