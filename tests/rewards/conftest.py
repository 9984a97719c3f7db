import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, request))
        self.server.authorization = self.headers["Authorization"]
        self.server.agent = self.headers["User-Agent"]
        status, reply, *headers = self.server.answer(request)
        with suppress(ConnectionError):
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    def do_GET(self):
        """Where a redirected request arrives."""
        self.server.redirected_authorization = self.headers["Authorization"]
        self.send_error(404)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as running:
        running.request_queue_size = 64
        running.server_bind()
        running.server_activate()
        running.requests, running.url = [], f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()
