"""A local HTTP stand-in for the Hugging Face Hub, written from the source of `huggingface_hub`.

    with serve(monkeypatch, tmp_path) as hub:            # the real client now talks to it
        commit = hub.seed("owner/model", {"config.json": "{}"})   # or a folder; again for a new commit
        hub.fail("tree", 503, times=2)

`hub.env` points a subprocess at it. `hub.requests` lists what was asked, as (route, method, path).
"""

import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import constants, file_download, hf_api
from huggingface_hub.utils import _http

from tests.standins.hub_repo import Repo
from tests.standins.hub_routes import ROUTES, Refusal, Reply, Request

TOKEN = "hf_standInWriteToken0123456789"


@dataclass
class Fault:
    route: str
    what: object
    times: float
    skip: int
    containing: str


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.token = TOKEN
        self.repos, self.requests, self.faults, self.env = {}, [], [], {}
        self.page_size = 1000
        self.resolves_prefixes = False  # The revision route refuses a short id; the commit list has it.
        self.honours_ranges = True
        self.lock, self.closing = threading.RLock(), threading.Event()

    def seed(self, repo, files, branch="main", *, commit_id=None):
        """Commits a folder or {path: bytes, text or None}, creating the repository. Returns the commit id."""
        if isinstance(files, Path):
            files = {p.relative_to(files).as_posix(): p.read_bytes() for p in files.rglob("*") if p.is_file()}
        with self.lock:
            return self.repos.setdefault(repo, Repo(repo)).commit(files, branch, commit_id=commit_id)

    def files(self, repo, revision="main"):
        return self.repos[repo].files(revision)

    def fail(self, route, what, *, times=float("inf"), skip=0, containing=""):
        """Spoils requests to a route ("*" for all) whose path has `containing`, after `skip` good ones.

        `what` is a status, a function to call first, "cut" (no reply), "lost" (done, but no reply),
        "half" (half of the body), "corrupt" (one byte of the body), "garbage" (a web page) or "hang".
        """
        self.faults.append(Fault(route, what, times, skip, containing))

    def asked(self, route):
        """The paths that were requested on a route."""
        return [path for name, _, path in self.requests if name == route]

    def next_fault(self, route, path):
        with self.lock:
            for fault in self.faults:
                if fault.route in (route, "*") and fault.containing in path and fault.times > 0:
                    fault.skip -= 1
                    if fault.skip < 0:
                        fault.times -= 1
                        return fault.what
        return None


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def answer(self):
        hub, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        for route in ROUTES:
            if self.command in route.methods and (found := re.fullmatch(route.pattern, url.path)):
                break
        else:
            return self.send(Refusal(404, "No such route").reply)
        hub.requests.append((route.__name__, self.command, unquote(url.path)))
        fault = hub.next_fault(route.__name__, unquote(url.path))
        if callable(fault):
            fault()
        if fault == "hang":
            hub.closing.wait()
        if fault in ("cut", "hang"):
            return None
        if fault == "garbage":
            return self.send(Reply(b"<html>Sign in to this network</html>"))
        try:
            if isinstance(fault, int):
                raise Refusal(fault, "A planted fault", "RepoNotFound" if fault == 404 else None)
            request = Request(url.path, parse_qs(url.query), self.headers, body)
            with hub.lock:
                reply = route(hub, request, *(part and unquote(part) for part in found.groups()))
        except Refusal as refusal:
            reply = refusal.reply
        return None if fault == "lost" else self.send(reply, fault)

    def send(self, reply, fault=None):
        body = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        if fault == "corrupt":
            body = bytes([body[0] ^ 1]) + body[1:]
        with suppress(ConnectionError):
            self.send_response(reply.status)
            kind = "application/octet-stream" if isinstance(reply.body, bytes) else "application/json"
            for name, value in {"Content-Length": len(body), "Content-Type": kind, **reply.headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body[: len(body) // 2] if fault == "half" else body)

    do_GET = do_HEAD = do_POST = do_PUT = answer


@contextmanager
def serve(monkeypatch, home):
    """A running stand-in, with this process's client pointed at it and its back-off sleeps skipped."""
    hub = Hub()
    hub.env = {
        "HF_ENDPOINT": hub.url,
        "HF_TOKEN": TOKEN,
        "HF_HOME": str(home / "hf-home"),
        "HF_HUB_CACHE": str(home / "hf-home" / "hub"),
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "0",
        "no_proxy": "127.0.0.1",
    }
    for name, value in hub.env.items():
        monkeypatch.setenv(name, value)
    for name, value in {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": hub.env["HF_HUB_CACHE"],
        "HF_TOKEN_PATH": str(home / "hf-home" / "token"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    sleepless = SimpleNamespace(**{**vars(time), "sleep": lambda seconds: None})
    for module in (_http, file_download):
        monkeypatch.setattr(module, "time", sleepless)
    threading.Thread(target=hub.serve_forever, args=(0.005,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.closing.set()
        hub.shutdown()
        hub.server_close()
