"""A secret reaches its server, and no byte of a run folder or of the output."""

import base64
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from end_to_end.jobs import assert_refused
from runkit import read_samples, secrets
from runkit.config_file import read_config, to_yaml

PASSWORD, KEY = "pw-7c1f0e", "key-93ab55"
LOGIN = base64.b64encode(f"me:{PASSWORD}".encode()).decode()


class Grader(BaseHTTPRequestHandler):
    """It fails its first request, and quotes it."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.requests.append(request := f"{self.path} {self.headers['Authorization']}")
            is_first = len(self.server.requests) == 1
        self.send_response(400 if is_first else 200)
        self.end_headers()
        self.wfile.write((request if is_first else str(sum(map(ord, body["response"])) % 7)).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def grader(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Grader) as server:
        server.requests, server.lock = [], threading.Lock()
        server.url = f"http://me:{PASSWORD}@127.0.0.1:{server.server_port}/score?api_key={KEY}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
    assert set(server.requests) <= {f"/score?api_key={KEY} Basic {LOGIN}"}


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    """Clear the secrets that runkit remembers, because a user runs each command in a new process."""

    def as_a_new_process():
        monkeypatch.setattr(secrets, "_secrets", set())
        monkeypatch.setattr(secrets, "_templates", {})

    as_a_new_process()
    return as_a_new_process


def assert_no_secret(*outcomes, folder="run"):
    texts = {str(file): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}
    texts |= {f"output {index}": (each.out + each.log).encode() for index, each in enumerate(outcomes)}
    assert not [name for name, text in texts.items() if any(s.encode() in text for s in (PASSWORD, KEY, LOGIN))]


def test_secrets_typed_in_a_url_are_not_kept_and_a_resume_names_their_variables(job, grader, forget, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    flags = f"--rm-type remote_rm --rm-url {grader.url} --num-rollout 1 --save run --use-wandb --wandb-mode offline"
    monkeypatch.setattr(sys, "argv", ["train-llm", *flags.split()])
    shown = [job.run(f"{flags} --dry-run"), job.run(flags)]
    assert any("HTTP 400 /score?api_key=***" in (row.get("error") or "") for row in read_samples("run", 1))
    assert b"RM_URL_PASSWORD" in next(Path("run/wandb").glob("offline-run-*/*.wandb")).read_bytes()

    forget()
    assert_refused(job.command("--load run --num-rollout 2"), "rm_url", "RM_URL_PASSWORD and RM_URL_API_KEY")
    shown.append(job.load("run --export-only --save-hf out"))
    monkeypatch.setenv("RM_URL_PASSWORD", PASSWORD)
    monkeypatch.setenv("RM_URL_API_KEY", KEY)
    grader.requests[1:] = []
    shown.append(job.load("run --num-rollout 2 --no-use-wandb"))
    assert len(grader.requests) > 1
    assert "rm_url is" not in shown[-1].log
    assert_no_secret(*shown)


def test_secrets_from_the_environment_are_stored_by_name_and_a_stored_one_is_dropped(job, grader, forget, monkeypatch):
    monkeypatch.setenv("GRADER_KEY", KEY)
    monkeypatch.setenv("GRADER_PASSWORD", PASSWORD)
    url = grader.url.replace(KEY, "${GRADER_KEY}").replace(PASSWORD, "${GRADER_PASSWORD}")
    first = job.run(f"--rm-type remote_rm --rm-url {url} --num-rollout 1 --save run")
    stored = read_config("run/config.yaml").values
    assert stored["rm_url"] == url
    assert_no_secret(first)

    # As the first format had it.
    Path("run/config.yaml").write_text(f"# Run folder format 1\n{to_yaml(stored | {'rm_url': grader.url})}")
    monkeypatch.delenv("GRADER_KEY")
    monkeypatch.delenv("GRADER_PASSWORD")
    forget()
    redrawn = job.command("report run")
    assert "RM_URL_PASSWORD" in Path("run/report.html").read_text()
    forget()
    assert_no_secret(redrawn, job.load("run --num-rollout 2"))


@pytest.mark.parametrize(
    "flags",
    [
        f"--rm-type remote_rm --rm-url htp://me:{PASSWORD}@127.0.0.1/score",
        f"--rm-type remote_rm --rm-url http://me:a/{PASSWORD}@127.0.0.1/score",
        f"--rm-urll http://me:{PASSWORD}@127.0.0.1",
        f"http://me:{PASSWORD}@127.0.0.1",
        f"--lr http://me:{PASSWORD}@127.0.0.1/{'long/' * 40}?key={KEY}",
        f'--apply-chat-template-kwargs {{"api_key":"{KEY}",',
        f"--rollout-backend sglang --sglang-api-key {KEY}",
        f"--rollout-backend sglang --sglang-urls me:{PASSWORD}@127.0.0.1:1",
        f"--prompt-data ftp://me:{PASSWORD}@127.0.0.1:1/rows.jsonl",
    ],
)
def test_secrets_are_not_quoted_by_a_refusal(job, flags):
    outcome = job.attempt(f"{flags} --save run --dry-run")
    assert_refused(outcome)
    assert_no_secret(outcome)
