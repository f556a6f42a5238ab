"""The reward remote_rm, against a server on loopback that also plays the proxy."""

import asyncio
import base64
import gc
import json
import logging
import os
import threading
import time
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from relax_core import Prompt, Sample
from relax_rollout import RewardConfig, Rewards

HANG_UP = (None, "")
HANG = (None, "hang")
ENDLESS = (200, "endless")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append((self.path, self.headers))
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        status, text, *headers = reply = self.server.replies.pop(0)
        if reply == HANG:
            self.server.finished.wait()
        if status is not None:
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(text.encode())
        with suppress(ConnectionError):
            while reply == ENDLESS:
                self.wfile.write(bytes(2**16))

    def do_CONNECT(self):
        self.send_error(407)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.bodies, server.finished = [], [], threading.Event()
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.finished.set()
        server.shutdown()


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between attempts, which are recorded and not waited out."""
    asked, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: asked.append(seconds) or sleep(0))
    return asked


async def generate():
    sample = Sample.from_prompt(Prompt(tokens=[1], text="3 + 4?", label=7))
    sample.response = r"It is \boxed{7}"
    return sample


@pytest.fixture
def ask(server, pauses):
    """Score one sample against a server that gives these replies in turn. Returns it and the bodies posted."""

    async def run(replies, rm_type="remote_rm", url="http://{}/score?token=secret", **settings):
        server.replies = list(replies)
        rewards = Rewards(RewardConfig(rm_type=rm_type, rm_url=url.format(server.address), **settings))
        try:
            return (await rewards.score([generate()]))[0], server.bodies
        finally:
            await rewards.close()

    return lambda *args, **settings: asyncio.run(run(*args, **settings))


def basic(login):
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def test_remote_retries_until_it_gets_a_reward(ask):
    sample, bodies = ask([(503, ""), HANG_UP, (429, ""), (200, "0.5")])
    assert (sample.reward, sample.error) == (0.5, None)
    assert bodies == [{"prompt": "3 + 4?", "response": r"It is \boxed{7}", "label": 7}] * 4


def test_remote_waits_as_long_as_the_server_asks_and_logs_no_secret(ask, pauses, caplog):
    with caplog.at_level(logging.DEBUG):
        sample, _ = ask([(429, "", ("Retry-After", "7")), (503, ""), (200, "1")])
    assert sample.reward == 1
    assert pauses == [pytest.approx(7.075, abs=0.025), pytest.approx(0.15, abs=0.05)]
    assert "/score" in caplog.text
    assert "secret" not in caplog.text


def test_remote_waits_until_the_date_that_the_server_names(ask, pauses):
    dates = [formatdate(time.time() + 20, usegmt=True), formatdate(0, usegmt=True), "soon"]
    sample, _ = ask([*((429, "", ("Retry-After", date)) for date in dates), (200, "1")])
    assert sample.reward == 1
    assert 10 < pauses[0] < 20.2
    assert max(pauses[1:]) < 0.5


def test_remote_sends_the_login_and_the_url_as_written(ask, server):
    ask([(200, "1")], url="http://me:p%40ss%E2%82%AC@{}/a%2Fb c?signature=x%2Fy%3A%2B&n=1")
    [(path, headers)] = server.requests
    assert path == "/a%2Fb%20c?signature=x%2Fy%3A%2B&n=1"
    assert (headers["Authorization"], headers["Accept-Encoding"]) == (basic("me:p@ss\u20ac"), "identity")


def test_remote_returns_the_servers_cookie(ask, server):
    ask([(503, "", ("Set-Cookie", "backend=a/1")), (200, "1")])
    assert [headers["Cookie"] for _, headers in server.requests] == [None, "backend=a/1"]


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_remote_uses_the_environments_proxy_unless_the_host_is_exempt(ask, server, monkeypatch, variable):
    monkeypatch.setenv(variable, f"you:word@{server.address}")
    ask([(200, "1")])
    monkeypatch.setenv("no_proxy", "localhost,127.0.0.1")
    ask([(200, "1")])
    assert [(path, headers["Proxy-Authorization"]) for path, headers in server.requests] == [
        (f"http://{server.address}/score?token=secret", basic("you:word")),
        ("/score?token=secret", None),
    ]


def test_remote_keeps_the_proxys_password_out_of_errors(ask, server, monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://you:hidden@{server.address}")
    sample, _ = ask([], url="https://{}/score?token=secret")
    assert "failed 10 times" in sample.error
    assert "407" in sample.error
    assert [word for word in ("hidden", "secret") if word in sample.error] == []


def test_remote_works_under_several_event_loops_and_leaks_no_session(server, caplog):
    server.replies = [(200, "1"), (200, "2")]
    rewards = Rewards(RewardConfig(rm_type="remote_rm", rm_url=f"http://{server.address}"))
    assert [asyncio.run(rewards.score([generate()]))[0].reward for _ in range(2)] == [1, 2]
    del rewards
    gc.collect()
    assert "Unclosed" not in caplog.text


def test_remote_boxed_sends_the_box_and_picks_the_key(ask):
    sample, (body,) = ask([(200, '{"score": 0, "acc": 1}')], "boxed_remote_rm", reward_key="acc")
    assert (sample.reward, body["response"]) == (1, "7")


@pytest.mark.parametrize(
    ("replies", "kind", "detail"),
    [
        ([(500, "out of memory")] * 10, "remote", "HTTP 500 out of memory"),
        ([(404, "")], "remote", "HTTP 404"),
        ([(307, "", ("Location", "/elsewhere"))], "remote", "HTTP 307"),
        ([HANG_UP] * 10, "remote", "failed 10 times"),
        ([(200, "1", ("Bad Header", "secret"))] * 10, "remote", "failed 10 times"),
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
    sample, _ = ask([(503, ""), HANG], reward_timeout=0.5)
    assert sample.reward is None
    assert sample.error.startswith("timeout: ")
    assert "HTTP 503" in sample.error
