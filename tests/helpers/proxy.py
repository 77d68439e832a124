"""Network faults on loopback: a closed port, and an HTTP proxy that injects error responses."""

import contextlib
import http.client
import http.server
import socket
import threading
import time

_EXCLUDED_HEADERS = ("content-length", "transfer-encoding", "connection", "expect")


@contextlib.contextmanager
def reserve_closed_port():
    """Yield a loopback `host:port` that refuses connections: it is bound, but not listening."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved_socket.getsockname()[1]}"


class _ProxyHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle_request(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append((self.command, self.path, self.headers, body))
        if time.monotonic() < proxy.failure_deadline:
            proxy.failure_count += 1
            return self.send_full_response(*proxy.error_response, [])
        headers = {k: v for k, v in self.headers.items() if k.lower() != "expect"}
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", proxy.target_port)
        ) as server:
            server.request(self.command, self.path, body, headers)
            response = server.getresponse()
            status, content = proxy.response_overrides.get(
                response.status, (response.status, response.read())
            )
            return self.send_full_response(status, content, response.getheaders())

    do_GET = do_PUT = do_POST = do_DELETE = do_PATCH = handle_request

    def send_full_response(self, status, body, headers):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in _EXCLUDED_HEADERS:
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class FaultProxy(http.server.ThreadingHTTPServer):
    """Records requests and forwards them to `target_port` on 127.0.0.1."""

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.target_port, self.failure_deadline, self.failure_count = target_port, 0, 0
        self.requests = []
        self.response_overrides = {}
        """The status and body to send in place of an upstream response, by upstream status."""
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def fail_for(self, seconds, status, body=b""):
        """Respond to every request with `status` and `body` for the next `seconds`."""
        self.error_response, self.failure_deadline = (status, body), time.monotonic() + seconds

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()
