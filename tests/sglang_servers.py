"""Real SGLang servers that start quickly and are shared between tests."""

import atexit
import json
import os
import select
import shlex
import shutil
import socket
import subprocess
import tempfile
import threading
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from relax_backends import EngineConfig, ModelConfig, inspect_model
from relax_backends.sglang import deployment, process
from relax_backends.sglang.commands import Commands
from relax_backends.sglang.config import SglangConfig
from relax_backends.sglang.engine import SglangEngine
from relax_backends.sglang.servers import Servers
from tiny_models import CONTEXT, shared_reference

SGLANG_PYTHON = os.environ.get("SGLANG_PYTHON", str(Path(__file__).parents[1] / ".backends/sglang/bin/python"))
TIMEOUT = 300
SPLIT = ("prefill", "decode")

_FORKS = Path(__file__).with_name("sglang_forks.py")
_RUNNING = {}


class _ForkedServer:
    """The part of `subprocess.Popen` that the engine uses, for a server that comes from the fork server."""

    _requests = None

    def __init__(self, arguments, environment, log):
        if _ForkedServer._requests is None:
            # The fork server exits when our end of the socket closes.
            _ForkedServer._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                command = [arguments[0], _FORKS, "--listen", str(theirs.fileno())]
                subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()])
        (its_stdin, stdin), (report, its_report) = os.pipe(), os.pipe()
        request = json.dumps({"arguments": arguments[1:], "environment": environment}).encode()
        socket.send_fds(self._requests, [request], [its_stdin, log.fileno(), its_report])
        os.close(its_stdin)
        os.close(its_report)
        self.stdin, self._report = os.fdopen(stdin, "wb"), os.fdopen(report, "rb", buffering=0)
        self.pid, self.returncode, self._lock = int(self._report.readline()), None, threading.Lock()

    def poll(self):
        with self._lock:
            if self.returncode is None and select.select([self._report], [], [], 0)[0]:
                self.returncode = int(self._report.readline())
                self._report.close()
        return self.returncode


def forked_servers():
    """While this is entered, the servers and routers that this process launches come from the fork server."""

    def start(arguments, **options):
        return _ForkedServer(arguments, options["env"], options["stdout"])

    return patch.object(process, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": start}))


def forking_python(folder):
    """An interpreter for --sglang-python whose servers fork their workers, for runs in other processes."""
    script = folder / "sglang-python"
    script.write_text(f'#!/bin/sh\nexec {shlex.join([SGLANG_PYTHON, str(_FORKS)])} "$@"\n')
    script.chmod(0o755)
    return script


@cache
def spec_of(folder):
    return inspect_model(ModelConfig(hf_checkpoint=str(folder), device="cpu", dtype="float32"))


def sglang_config(**settings):
    return SglangConfig(**{"rollout_backend": "sglang", "sglang_python": SGLANG_PYTHON, **settings})


def shared_deployment(folder, kinds=("regular",)):
    """Servers for models of the folder's shape, with whatever weights the last test left.

    Qwen3 gets two tensor-parallel ranks. A context shorter than the usual one is for the engine alone to keep.
    """
    shape = json.loads((Path(folder) / "config.json").read_text())
    if "max_position_embeddings" in shape:
        shape["max_position_embeddings"] = max(shape["max_position_embeddings"], CONTEXT)
    key = json.dumps([shape, kinds], sort_keys=True)
    if key not in _RUNNING:
        copy = Path(shutil.copytree(folder, tempfile.mkdtemp(), dirs_exist_ok=True))
        atexit.register(shutil.rmtree, copy)
        (copy / "config.json").write_text(json.dumps(shape))
        ranks = 2 if shape["model_type"] == "qwen3" else 1
        config = sglang_config(
            sglang_engine_kinds=kinds, rollout_num_gpus_per_engine=ranks, sglang_open_ports=kinds == SPLIT
        )
        engine = EngineConfig(max_running_requests=64, kv_cache_gib=0.01)
        spec = spec_of(copy)
        with forked_servers():
            _RUNNING[key] = deployment.launch(
                Commands(spec=spec, config=config, engine=engine, sleeps=True, routed_experts=bool(spec.routing)),
                TIMEOUT,
            )
    return _RUNNING[key]


@atexit.register
def stop_shared():
    while _RUNNING:
        _RUNNING.popitem()[1].stop(keep_logs=False)


def shared_url(folder):
    return shared_deployment(folder).url


async def shared_engine(folder, kinds=("regular",), *, launched=False):
    """An engine on shared servers, which have the folder's weights as version 0. Close it when done.

    With `launched` it takes them for its own, and so shares memory with them.
    """
    if len(kinds) == 1 and not launched:
        engine = SglangEngine.attach(spec_of(folder), shared_url(folder), timeout=TIMEOUT)
    else:
        borrowed = replace(shared_deployment(folder, kinds), processes=[], folder=None, is_local=launched)
        engine = SglangEngine(spec_of(folder), Servers(borrowed, TIMEOUT))
    await engine.update_weights(0, shared_reference(folder).named_parameters())
    return engine
