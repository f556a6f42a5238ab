"""A Hugging Face hub on loopback, which serves folders and can fail."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

_ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(resolve|tree|revision)/([^/]+)/?(.*))?")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.failing = set()
        """Files' names, or "tree" for the list of them."""
        self.downloaded = []
        self.commits = {}

    def push(self, repository, folder):
        files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[repository, "main"] = self.commits[repository, commit] = commit, files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        repository, kind, revision, name = _ROUTE.fullmatch(unquote(urlsplit(self.path).path)).groups()
        commit, files = self.server.commits.get((repository, revision or "main"), (None, {}))
        if commit is None:
            self._answer(404, {"X-Error-Code": "RepoNotFound"})
        elif {name, kind} & self.server.failing:
            self._answer(403)  # A 5xx fails too, but only after the client has waited and tried again.
        elif kind == "tree":
            listed = [{"type": "file", "path": k, "size": len(v), "oid": _etag(v)} for k, v in files.items()]
            self._answer(200, body=json.dumps(listed).encode())
        elif kind != "resolve":
            self._answer(200, body=json.dumps({"id": repository, "sha": commit}).encode())
        elif name in files:
            self.server.downloaded += [name] * (self.command == "GET")
            self._answer(200, {"X-Repo-Commit": commit, "ETag": f'"{_etag(files[name])}"'}, files[name])
        else:
            self._answer(404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def _answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _etag(content):
    return hashlib.sha1(content).hexdigest()
