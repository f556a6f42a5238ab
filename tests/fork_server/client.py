"""Runs as `sitecustomize` in each new interpreter, and hands its work to the fork server if there is one.

It imports the C modules behind `signal` and `socket`, because the Python wrappers would double its start-up time.
"""

import _signal
import _socket
import marshal
import os
import sys

_UNCAUGHT = {_signal.SIGKILL, _signal.SIGSTOP, _signal.SIGCHLD}


def _open_files():
    # The listing includes the descriptor that it was read through, which is closed by now.
    return [int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")]  # noqa: PTH208


def _forward_signals(pid):
    def forward(number, _):
        try:  # noqa: SIM105
            os.kill(pid, number)
        except ProcessLookupError:
            pass

    for number in set(range(1, 32)) - _UNCAUGHT:
        _signal.signal(number, forward)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, [])


def _exit_like(code):
    if code < 0:
        if -code != _signal.SIGKILL:
            _signal.signal(-code, _signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def _hand_over():
    """Returns only if this interpreter has to do the work itself."""
    address = f"{__file__.rpartition('/')[0]}/server-{os.stat(sys.prefix).st_ino}"  # noqa: PTH116
    if not os.path.exists(address):  # noqa: PTH110
        return
    files = _open_files()
    request = {
        "pid": os.getpid(),
        "executable": sys.executable,
        "command": sys.orig_argv,
        "path": sys.path,
        "safe_path": sys.flags.safe_path,
        "unbuffered": sys.stderr is not None and sys.stderr.write_through,
        "environment": dict(os.environ),
        "directory": os.getcwd(),  # noqa: PTH109
        "files": files,
        "blocked": _signal.pthread_sigmask(_signal.SIG_BLOCK, []),
        "ignored": [number for number in range(1, 32) if _signal.getsignal(number) == _signal.SIG_IGN],
    }
    rights = b"".join(file.to_bytes(4, sys.byteorder) for file in files)
    while True:
        server = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        server.connect(address)
        server.sendmsg([marshal.dumps(request)], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)])
        if (reply := server.recv(256)).isdigit():
            break
        server.close()
        if not (address := reply):  # The reply is a fork's id, another server's address, or empty for a refusal.
            return
    _forward_signals(int(reply))
    for file in files:  # Otherwise the reader of a pipe would not see the fork close it.
        os.close(file)
    _exit_like(int(server.recv(32) or -_signal.SIGKILL))


_hand_over()
