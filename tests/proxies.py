"""Loopback proxies that stand in front of the real servers, and slow them down or make them misbehave."""

import http.client
import socket
import threading
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import BaseRequestHandler, ThreadingTCPServer


@contextmanager
def _serving(server):
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@contextmanager
def slow_link(port, bytes_per_second, stall_after=float("inf")):
    """Yields a port that leads to `port`. A direction that has carried `stall_after` bytes goes silent."""
    done = threading.Event()

    def carry(source, sink):
        carried = 0
        with suppress(OSError):
            while data := source.recv(65536):
                if (carried := carried + len(data)) > stall_after:
                    done.wait()
                sink.sendall(data)
                time.sleep(len(data) / bytes_per_second)
            sink.shutdown(socket.SHUT_RDWR)

    class Handler(BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as upstream:
                threading.Thread(target=carry, args=(upstream, self.request), daemon=True).start()
                carry(self.request, upstream)

    server = ThreadingTCPServer(("127.0.0.1", 0), Handler)
    server.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)  # A link holds little, unlike loopback.
    with _serving(server) as proxy_port:
        try:
            yield proxy_port
        finally:
            done.set()


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    then: bytes | None = None  # If given, half the body is sent, then these bytes outside TLS, and then nothing.


def error(status, code):
    return Reply(status, f"<Error><Code>{code}</Code><Message>Made up.</Message></Error>".encode())


@dataclass
class Request:
    method: str
    path: str
    headers: dict  # With names in lower case.
    body: bytes
    client_port: int
    upstream_port: int

    def forward(self, without=()):
        """Headers are part of the signature, so a request that loses some is signed again."""
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials
        from servers import CREDENTIALS

        kept = {
            name: value
            for name, value in self.headers.items()
            if name.startswith(("if-", "x-amz-meta-")) and name not in without
        }
        signed = AWSRequest(self.method, f"http://127.0.0.1:{self.upstream_port}{self.path}", kept, self.body)
        keys = Credentials(CREDENTIALS["AWS_ACCESS_KEY_ID"], CREDENTIALS["AWS_SECRET_ACCESS_KEY"])
        S3SigV4Auth(keys, "s3", "us-east-1").add_auth(signed)
        with closing(http.client.HTTPConnection("127.0.0.1", self.upstream_port)) as upstream:
            upstream.request(self.method, self.path, self.body, dict(signed.headers))
            reply = upstream.getresponse()
            headers = {k: v for k, v in reply.getheaders() if k.lower().startswith(("etag", "x-amz-meta-"))}
            return Reply(reply.status, reply.read(), headers)


class S3Proxy:
    """Set `rule` to a function from a request to its reply, or to None for the real server's reply."""

    def __init__(self):
        self.rule, self.requests = lambda request: None, []

    def answer_next(self, method, *answers):
        """Give the next requests of one method to these functions in turn."""
        waiting = list(answers)
        self.rule = lambda request: waiting.pop(0)(request) if waiting and request.method == method else None

    @contextmanager
    def running(self, upstream_port, tls=None):
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def answer(self):
                headers = {name.lower(): value for name, value in self.headers.items()}
                body = self.rfile.read(int(headers.get("content-length", 0)))
                request = Request(self.command, self.path, headers, body, self.client_address[1], upstream_port)
                proxy.requests.append(request)
                reply = proxy.rule(request) or request.forward()
                self.send_response(reply.status)
                for name, value in {**reply.headers, "Content-Length": len(reply.body)}.items():
                    self.send_header(name, value)
                self.end_headers()
                if reply.then is not None:
                    self.wfile.write(reply.body[: len(reply.body) // 2])
                    socket.socket.sendall(self.connection, reply.then)
                    self.close_connection = True
                elif self.command != "HEAD":
                    self.wfile.write(reply.body)

            do_GET = do_HEAD = do_PUT = do_DELETE = answer

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        with _serving(server) as port:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{port}"
