import asyncio
import json
import logging
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from relax_core.sample import Prompt, Sample
from relax_rollout.rewards import RewardConfig, Rewards, remote

HANG_UP = (None, "")
HANG = (None, "hang")
ENDLESS = (200, "endless")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        reply = status, text = self.server.replies.pop(0)
        if reply == HANG:
            self.server.finished.wait()
        if status is not None:
            self.send_response(status)
            if text == "wait":
                self.send_header("Retry-After", "1")
            self.end_headers()
            self.wfile.write(text.encode())
        with suppress(ConnectionError):
            while reply == ENDLESS:
                self.wfile.write(bytes(2**16))

    def log_message(self, *args):
        pass


@pytest.fixture
def ask(monkeypatch):
    """Score one sample against a server that gives these replies in turn. Returns it and the bodies posted."""
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(remote, "_FIRST_PAUSE", 0.0001)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.bodies, server.finished = [], threading.Event()
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()

    async def generate():
        sample = Sample.from_prompt(Prompt(tokens=[1], text="3 + 4?", label=7))
        sample.response = r"It is \boxed{7}"
        return sample

    async def run(replies, rm_type="remote_rm", **settings):
        server.replies = list(replies)
        url = f"http://127.0.0.1:{server.server_port}/score?token=secret"
        rewards = Rewards(RewardConfig(rm_type=rm_type, rm_url=url, **settings))
        try:
            return (await rewards.score([generate()]))[0], server.bodies
        finally:
            await rewards.close()

    yield lambda *args, **settings: asyncio.run(run(*args, **settings))
    server.finished.set()
    server.shutdown()
    server.server_close()


def test_remote_retries_until_it_gets_a_reward(ask):
    sample, bodies = ask([(503, ""), HANG_UP, (429, ""), (200, "0.5")])
    assert (sample.reward, sample.error) == (0.5, None)
    assert bodies == [{"prompt": "3 + 4?", "response": r"It is \boxed{7}", "label": 7}] * 4


def test_remote_waits_as_long_as_the_server_asks_and_logs_no_secret(ask, caplog):
    ask([(200, "1")])  # The first request also imports httpx.
    began = time.monotonic()
    with caplog.at_level(logging.INFO):
        sample, _ = ask([(429, "wait"), (200, "1")])
    assert (sample.reward, time.monotonic() - began >= 1) == (1, True)
    assert "/score" in caplog.text
    assert "secret" not in caplog.text


def test_remote_boxed_sends_the_box_and_picks_the_key(ask):
    sample, (body,) = ask([(200, '{"score": 0, "acc": 1}')], "boxed_remote_rm", reward_key="acc")
    assert (sample.reward, body["response"]) == (1, "7")


@pytest.mark.parametrize(
    ("replies", "kind", "detail"),
    [
        ([(500, "out of memory")] * 10, "remote", "HTTP 500 out of memory"),
        ([(404, "")], "remote", "HTTP 404"),
        ([(404, "Cannot POST /score?token=secret")], "remote", "HTTP 404 Cannot POST /score?token=***"),
        ([(200, "secret is wrong")], "invalid", "*** is wrong"),
        ([(200, '"secret is wrong"')], "invalid", "*** is wrong"),
        ([(200, "<html>")], "invalid", "not JSON"),
        ([(200, "null")], "invalid", "None"),
        ([(200, "[" * 100_000)], "invalid", "not JSON"),
        ([ENDLESS], "remote", "larger than the limit of 16 MiB"),
    ],
)
def test_remote_reports_a_failure(ask, replies, kind, detail):
    sample, bodies = ask(replies)
    assert (sample.reward, sample.error.partition(": ")[0], len(bodies)) == (None, kind, len(replies))
    assert detail in sample.error
    assert "secret" not in sample.error


def test_remote_time_out_keeps_the_last_cause(ask):
    sample, _ = ask([(503, ""), HANG], reward_timeout=1)
    assert sample.reward is None
    assert sample.error.startswith("timeout: ")
    assert "HTTP 503" in sample.error
