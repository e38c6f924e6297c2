"""Servers on loopback for the tests of vLLM as an engine: the real one, and a gateway that plants faults."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import httpx

DIRECT = httpx.Client(trust_env=False, timeout=None, limits=httpx.Limits(max_keepalive_connections=0))


class JsonServer:
    """It runs in threads of this process. `kill`, `freeze` and `thaw` act as the signals do on a process."""

    def __init__(self, port=0):
        owner = self
        self.is_dead = False
        self.is_thawed = threading.Event()
        self.is_thawed.set()

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                url = urlsplit(self.path)
                body = owner.parse(self.rfile.read(int(self.headers.get("Content-Length", 0))), self.headers)
                owner.is_thawed.wait()
                status, result = owner.answer(url.path, dict(parse_qsl(url.query)), body, self.headers)
                owner.is_thawed.wait()
                if not owner.is_dead:
                    self.send_response(status)
                    self.end_headers()
                    self.wfile.write((result if isinstance(result, str) else json.dumps(result)).encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 1024

            def handle_error(self, *arguments):
                if not isinstance(sys.exception(), ConnectionError | ValueError):  # the client has aborted
                    super().handle_error(*arguments)

        self.server = Server(("127.0.0.1", port), Handler)
        self.port = self.server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        self.thread = threading.Thread(target=self.server.serve_forever, args=[0.02], daemon=True)
        self.thread.start()

    def parse(self, body, headers):
        return json.loads(body or "null")

    def kill(self):
        self.is_dead = True
        self.server.shutdown()
        self.server.server_close()
        self.thaw()

    def freeze(self):
        self.is_thawed.clear()

    def thaw(self):
        self.is_thawed.set()


class Gateway(JsonServer):
    """`change(route, query, body)` may edit a request, or return the answer in place of the server."""

    def __init__(self, target, change=lambda *_: None):
        self.target = target
        self.change = change
        self.requests = []
        super().__init__()

    def answer(self, route, query, body, headers):
        if (made_up := self.change(route, query, body)) is not None:
            return made_up
        self.requests.append((route, body))
        response = DIRECT.request("GET" if body is None else "POST", self.target.url + route, params=query, json=body)
        return response.status_code, response.text


class RealVllm:
    def __init__(self, arguments, variables):
        self.port = int(arguments[arguments.index("--port") + 1])
        self.url = f"http://127.0.0.1:{self.port}"
        with tempfile.TemporaryFile() as log:
            self.process = subprocess.Popen(
                ["vllm", *arguments], env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
            )
            while not self.is_ready():
                assert self.process.poll() is None, os.pread(log.fileno(), 2**22, 0).decode()[-3000:]
                time.sleep(0.2)

    def is_ready(self):
        with suppress(httpx.TransportError):
            return DIRECT.get(f"{self.url}/health").is_success

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def freeze(self):
        os.killpg(self.process.pid, signal.SIGSTOP)

    def thaw(self):
        os.killpg(self.process.pid, signal.SIGCONT)
