"""A teacher's server that misbehaves. `backends` has the tests against a real one."""

import json
import socket
import threading
import traceback
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from relax_backends import remote_teacher
from relax_backends.remote_teacher import RemoteTeacher, check_teacher
from relax_backends.sglang import api
from relax_core import InputError, Prompt, RunError, Sample
from relax_core.sample import Media
from sglang_servers import spec_of


@pytest.fixture(autouse=True)
def _retry_at_once(monkeypatch):
    monkeypatch.setattr(remote_teacher, "_RETRY_DELAYS", (0, 0))


@pytest.fixture
def sample():
    sample = Sample.from_prompt(Prompt(tokens=[2, 3]))
    sample.append_sampled([4, 5], [0, 0], [0, 0])
    return sample


@contextmanager
def answering(*replies, length=None):
    """A server that gives each (status, body) once, and may claim a `length` for it."""
    left = list(replies)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = left.pop(0)
            self.send_response(status)
            if length:
                self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.do_POST()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
    assert not left


def scored(*rows):
    return 200, {"meta_info": {"input_token_logprobs": [(None, 3), *rows]}}


def test_remote_teacher_tries_again_when_the_server_is_busy(sample):
    with answering((503, "busy"), (429, "busy"), scored((-1, 4), (-2, 5))) as url:
        (found,) = RemoteTeacher(url, timeout=30).log_probs([sample], 1.0)
    assert found.tolist() == [0, 0, -1, -2]


@pytest.mark.parametrize(
    ("replies", "cause"),
    [
        ([(500, "broken")] * 3, "500.*broken"),
        ([(400, "too long")], "400.*too long"),
        ([(200, "hello")], "without meta_info"),
        ([scored((-1, 4))], "did not score all 4 tokens"),
        ([scored((-1, 4), (None, 5))], "not finite"),
    ],
)
def test_remote_teacher_names_its_url_in_a_failure(sample, replies, cause):
    with answering(*replies) as url, pytest.raises(RunError, match=f"{url} .*{cause}"):
        RemoteTeacher(url, timeout=30).log_probs([sample], 1.0)


@pytest.mark.parametrize(("body", "length"), [("short", 2**40), ("long" * 300, None)], ids=["claimed", "streamed"])
def test_remote_teacher_refuses_a_reply_past_the_limit(sample, monkeypatch, body, length):
    monkeypatch.setattr(api, "MAX_REPLY_BYTES", 1000)
    with answering((200, body), length=length) as url, pytest.raises(RunError, match="more than 1000 bytes"):
        RemoteTeacher(url, timeout=30).log_probs([sample], 1.0)


@pytest.mark.parametrize(("listens", "cause"), [(False, "does not answer"), (True, "has not answered for 0.05 s")])
def test_remote_teacher_that_is_gone_is_not_ours_to_restart(sample, listens, cause):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        address = f"127.0.0.1:{port.getsockname()[1]}"
        teacher = RemoteTeacher(f"http://me:secret@{address}/generate?key=secret", timeout=0.05 if listens else 30)
        with pytest.raises(RunError, match=f"http://{address} {cause}") as caught:
            teacher.log_probs([sample], 1.0)
    assert type(caught.value) is RunError
    assert "secret" not in "".join(traceback.format_exception(caught.value.with_traceback(None)))


def test_remote_teacher_check_refuses_what_is_not_a_teacher(tiny_model):
    spec = spec_of(tiny_model())
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{port.getsockname()[1]}"
        with pytest.raises(InputError, match=f"{address} does not answer"):
            check_teacher(f"http://{address}", spec)
        with pytest.raises(InputError, match="not a URL"):
            check_teacher(address, spec)
    with answering((200, {})) as url, pytest.raises(InputError, match="must be a running SGLang server"):
        check_teacher(url, spec)


def test_remote_teacher_refuses_media(sample):
    image = Media(kind="image", digest="0", positions=np.array([0]), inputs={}, file=b"")
    with answering() as url, pytest.raises(InputError, match="only text"):
        RemoteTeacher(url, timeout=30).log_probs([replace(sample, media=(image,))], 1.0)
