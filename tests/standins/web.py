"""A static web host on loopback that serves a folder, with the faults of real mirrors."""

import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Mirror(ThreadingHTTPServer):
    """`requests` has (path, headers). `sent` counts the bytes of each file."""

    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}/npu"
        self.requests, self.faults, self.sent = [], {}, {}
        self.honours_ranges = self.states_length = True
        self.closing = threading.Event()

    def fail(self, containing, *faults):
        """The next requests for such a path get these: a status, "cut", "half", "garbage" or "hang"."""
        self.faults[containing] = list(faults)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        host, name = self.server, unquote(urlsplit(self.path).path).removeprefix("/npu/")
        host.requests.append((self.path, self.headers))
        fault = next((faults.pop(0) for part, faults in host.faults.items() if part in name and faults), None)
        if fault == "hang":
            host.closing.wait()
        if fault in ("cut", "hang"):
            return
        if isinstance(fault, int) or not (host.folder / name).is_file():
            self.send_error(fault if isinstance(fault, int) else 404)
            return
        body = b"<html>Sign in</html>" if fault == "garbage" else (host.folder / name).read_bytes()
        wanted = host.honours_ranges and re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
        start = int(wanted[1]) if wanted else 0
        if start and start >= len(body):
            self.send_error(416)
            return
        self.send_response(206 if wanted else 200)
        if wanted:
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        if host.states_length:
            self.send_header("Content-Length", len(body) - start)
        self.end_headers()
        body = body[start : (start + len(body)) // 2 if fault == "half" else None]
        host.sent[name] = host.sent.get(name, 0) + len(body)
        with suppress(ConnectionError):
            self.wfile.write(body)


@contextmanager
def serve_folder(folder):
    host = Mirror(folder)
    threading.Thread(target=host.serve_forever, args=(0.005,), daemon=True).start()
    try:
        yield host
    finally:
        host.closing.set()
        host.shutdown()
        host.server_close()
