"""Servers of a test's own, from their start to their end."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from transformers import GenerationConfig

from relax_backends import EngineConfig
from relax_backends.sglang import watchdog
from relax_backends.sglang.api import call_blocking
from relax_backends.sglang.commands import Commands
from relax_backends.sglang.engine import SglangEngine
from relax_backends.sglang.process import Process
from relax_core import InputError, Request, RunError, SamplingParams, Status
from relax_core.errors import ServiceLostError
from sglang_servers import TIMEOUT, sglang_config, spec_of
from tiny_models import EOS_ID, reference_log_probs, shared_reference

pytestmark = pytest.mark.backends

PROMPT = [5, 17, 40, 8, 61, 33, 12]
SMALL = EngineConfig(max_running_requests=8)

OWNER = """
import sys, threading, time
from relax_backends import EngineConfig
from relax_backends.sglang.deployment import _respects_seeds
from relax_backends.sglang.engine import SglangEngine
from sglang_servers import TIMEOUT, sglang_config, spec_of

engines = []
arguments = spec_of(sys.argv[1]), sglang_config(), EngineConfig(max_running_requests=8)
starter = threading.Thread(target=lambda: engines.append(SglangEngine.launch(*arguments, start_timeout=TIMEOUT)))
starter.start()
starter.join()
time.sleep(1)
engines[0].check()
assert _respects_seeds(engines[0]._servers.deployment.url, TIMEOUT)
print("ready", flush=True)
sys.stdin.read()
"""


def ask(name="a", tokens=PROMPT, new=8, **sampling):
    return Request(id=str(name), tokens=tokens, sampling=SamplingParams(max_new_tokens=new, **sampling))


@torch.no_grad()
def assert_scored_by(folder, request, result):
    tokens, temperature = [*request.tokens, *result.tokens], request.sampling.temperature
    expected = reference_log_probs(shared_reference(folder), tokens, temperature)[0][len(request.tokens) - 1 :]
    assert result.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def pids_of(engine):
    """The servers' ids, and then their router's."""
    return [process.pid for process in engine._servers.deployment.processes]


def process_tree(*pids):
    leaders = [psutil.Process(pid) for pid in pids]
    return [*leaders, *(child for leader in leaders for child in leader.children(recursive=True))]


def scheduler_of(pid):
    return next(process for process in process_tree(pid) if process.name().startswith("sglang::sched"))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_gone(processes, seconds):
    deadline = time.monotonic() + seconds
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not [process for process in processes if is_alive(process)]


@pytest.mark.usefixtures("fork_server")
def test_sglang_router_serves_from_both_servers_until_one_is_killed(tiny_model):
    old, new = tiny_model(), tiny_model(seed=1)
    config = sglang_config(sglang_engine_kinds=("regular", "placeholder", "regular"))
    engine = SglangEngine.launch(spec_of(old), config, SMALL, start_timeout=TIMEOUT, sleeps=True)
    processes = process_tree(*pids_of(engine))

    async def main():
        try:
            await engine.update_weights(1, shared_reference(new).named_parameters())
            requests = [ask(token, [token] * 5, temperature=0.7) for token in range(2, 26)]
            for request, result in zip(requests, await asyncio.gather(*map(engine.generate, requests)), strict=True):
                assert_scored_by(new, request, result)
            logs = Path(psutil.Process(pids_of(engine)[-1]).open_files()[0].path).parent
            served = [path.read_text().count("Prefill batch") for path in logs.glob("regular-*.log")]
            assert len(served) == 2
            assert min(served) > 1  # One is the warm-up.
            assert {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"} == {
                "127.0.0.1"
            }

            # A logit of 0 is never among the top two, so no response ends before it is interrupted.
            endless = {name: tensor.detach().clone() for name, tensor in shared_reference(old).named_parameters()}
            endless["lm_head.weight"][EOS_ID] = 0
            await engine.update_weights(2, endless.items())
            tasks = [asyncio.create_task(engine.generate(ask(name, new=900, top_k=2))) for name in "abc"]
            await asyncio.sleep(0.3)
            await engine.abort("a")
            assert (await tasks[0]).status == Status.ABORTED
            engine.check()
            psutil.Process(pids_of(engine)[0]).kill()
            for call in (
                *tasks[1:],
                engine.generate(ask()),
                engine.sleep(),
                engine.wake(),
                engine.update_weights(3, []),
            ):
                with pytest.raises(ServiceLostError):
                    await call
            with pytest.raises(ServiceLostError):
                engine.check()
            return logs
        finally:
            await engine.close()

    kept = asyncio.run(asyncio.wait_for(main(), 120))
    assert_gone(processes, 1)
    shutil.rmtree(kept)


@pytest.mark.usefixtures("fork_server")
def test_sglang_frozen_server_is_lost_and_close_leaves_no_process(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "_FROZEN_SECONDS", 0.3)
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    GenerationConfig(do_sample=True, repetition_penalty=1.5, temperature=0.3, top_k=2).save_pretrained(folder)
    engine = SglangEngine.launch(spec_of(folder), sglang_config(), SMALL, start_timeout=TIMEOUT, longest=64)
    processes = process_tree(*pids_of(engine))

    async def main():
        try:
            assert_scored_by(folder, ask(), await engine.generate(ask(new=20)))
            with pytest.raises(InputError, match="Raise --kv-cache-gib"):
                await engine.generate(ask(new=900))
            scheduler_of(pids_of(engine)[0]).suspend()
            with pytest.raises(ServiceLostError, match="frozen"):
                await asyncio.wait_for(engine.generate(ask()), 30)
        finally:
            began = time.monotonic()
            await engine.close()
        assert time.monotonic() - began < 4

    asyncio.run(main())
    assert_gone(processes, 0.5)


def test_sglang_servers_outlive_the_thread_that_started_them_but_not_its_process(tiny_model, tmp_path):
    """Nothing is forked here, so this also shows that spawned workers get our sampler."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(tmp_path.parent)}
    command = [sys.executable, "-c", OWNER, str(tiny_model())]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as owner:
        try:
            assert owner.stdout.readline() == "ready\n"
            processes = process_tree(owner.pid)
            assert scheduler_of(owner.pid)
        finally:
            owner.kill()
    assert_gone(processes, 4)


@pytest.mark.usefixtures("fork_server")
def test_sglang_plain_server_can_be_attached_and_is_watched(tiny_model, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(watchdog, "_PING_SECONDS", 0.2)
    new = tiny_model(seed=1)
    commands = Commands(spec=spec_of(new), config=sglang_config(), engine=SMALL, folder=tmp_path)
    (command,) = commands.servers()
    python, _launcher, _what, *flags = command.arguments
    server = Process(replace(command, arguments=[python, "-m", "sglang.launch_server", *flags]), tmp_path)

    async def main():
        engine = SglangEngine.attach(spec_of(new), command.endpoint.url, timeout=6)
        await engine.update_weights(1, shared_reference(tiny_model()).named_parameters())
        for request in (ask(temperature=0.5, top_k=1), ask(temperature=0.7, top_k=5, top_p=0.8)):
            assert_scored_by(tiny_model(), request, await engine.generate(request))
        # Only now, since the time limit also covers the weight update.
        engine._servers.watchdog._timeout = 0.5
        scheduler_of(server.pid).suspend()
        with pytest.raises(ServiceLostError, match="has not answered"):
            await asyncio.wait_for(engine.generate(ask()), 30)
        await engine.close()

    try:
        deadline = time.monotonic() + TIMEOUT
        while not server.exited and time.monotonic() < deadline:
            try:
                call_blocking(command.endpoint.url, "/ready", timeout=2)
                break
            except RunError:
                time.sleep(0.3)
        asyncio.run(main())
    finally:
        commands.reserved_ports.close()
        server.kill()
        server.wait(time.monotonic() + 4)
    assert "ignores seeds" in caplog.text


@pytest.mark.usefixtures("fork_server")
def test_sglang_unknown_option_is_named(tiny_model):
    config = sglang_config(sglang_options={"mem_fractoin": 0.5})
    with pytest.raises(InputError, match=r"sglang_options: .*--mem-fractoin"):
        SglangEngine.launch(spec_of(tiny_model()), config, SMALL, start_timeout=TIMEOUT)


def test_sglang_slow_start_ends_on_time_and_names_the_log(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = set(psutil.Process().children())
    with pytest.raises(RunError, match=r"not ready after 1 s\. Its log, .*regular-0\.log"):
        SglangEngine.launch(spec_of(tiny_model()), sglang_config(), SMALL, start_timeout=1)
    assert set(psutil.Process().children()) == before
