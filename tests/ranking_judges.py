"""A scripted judge that ranks, and an OpenAI-style server on loopback that plays it."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def shown(messages):
    """The responses in a judge's prompt, by ID and in order."""
    return dict(re.findall(r"<response (\w+)>\n(.*?)\n</response \1>", messages[-1]["content"], re.DOTALL))


def likes_digits(messages):
    return "\n".join(f"{name}: {sum(map(str.isdigit, text))}" for name, text in shown(messages).items())


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        status, reply = 200, {"choices": [{"message": {"content": self.server.judge(body["messages"])}}]}
        if self.headers["Authorization"] != "Bearer the-right-key":
            status, reply = 401, {"error": {"message": f"Incorrect key: {self.headers['Authorization']}"}}
        elif len(body["messages"][-1]["content"]) > self.server.context:
            status, reply = 400, {"error": {"message": "The maximum context length is exceeded."}}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *args):
        pass


@contextmanager
def chat_server(judge=likes_digits, context=10_000):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.judge, server.context = [], judge, context
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
