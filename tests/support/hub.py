"""A small model hub on the loopback interface."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

from huggingface_hub import constants

from specrace.checkpoints.resolve import gguf_files

MODEL = "owner/model"


def find_files(name):
    files = gguf_files(name)
    files.folder.download(files.parts)
    return files.paths


class Hub(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {}
        self.requests = []
        self.downloads = []
        self.ranges = []  # (file, number of bytes) of each request for a part of a file
        self.ignores_ranges = False
        self.refusals = {}  # the end of a path -> (status, error code)
        self.cut_off = None  # a file whose downloads break

    def publish(self, files):
        self.main = f"{len(self.commits) + 1:040x}"
        self.commits[self.main] = files

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        for ending, (status, code) in hub.refusals.items():
            if path.endswith(ending):
                return self.reply(status, {"X-Error-Code": code})
        if path in (f"/api/models/{MODEL}", f"/api/models/{MODEL}/revision/main"):
            siblings = [{"rfilename": name} for name in hub.commits[hub.main]]
            return self.reply(200, {}, json.dumps({"id": MODEL, "sha": hub.main, "siblings": siblings}).encode())
        if path.startswith(f"/api/models/{MODEL}/tree/"):
            files = hub.commits[path.rpartition("/")[2]]
            listing = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            return self.reply(200, {}, json.dumps(listing).encode())
        if not path.startswith(f"/{MODEL}/resolve/"):
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        revision, name = path.removeprefix(f"/{MODEL}/resolve/").split("/", 1)
        commit = hub.main if revision == "main" else revision
        if (data := hub.commits[commit].get(name)) is None:
            return self.reply(404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            part = data[int(wanted[1]) : int(wanted[2]) + 1]
            hub.ranges.append((name, len(part)))
            if not hub.ignores_ranges:
                return self.reply(206, headers, part, cut=name == hub.cut_off)
        elif self.command == "GET":
            hub.downloads.append(name)
        return self.reply(200, headers, data, cut=name == hub.cut_off)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b"", cut=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # The client may hang up once it has what it came for.
                self.wfile.write(body[:10] if cut else body)

    def log_message(self, *args):
        pass


@contextmanager
def running_hub(tmp_path, monkeypatch):
    """Start a hub, and point the library at it with an empty cache."""
    hub = Hub()
    threading.Thread(target=hub.serve_forever, args=(0.005,), daemon=True).start()
    url = f"http://127.0.0.1:{hub.server_port}"
    settings = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the client waits between retries
    monkeypatch.chdir(tmp_path)
    yield hub
    hub.stop()
