"""The little of the Hugging Face hub's API that its clients need, served on loopback."""

import hashlib
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" * 6 + "abcd"
_ROUTE = re.compile(r"/(api/)?(?:models/|datasets/)?([^/]+/[^/]+)(?:/([^/]+)/[^/]+/?(.*))?")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if route and route[2] in self.server.gated:
            return self._send(403, b"", {"X-Error-Code": "GatedRepo"})
        if not route or route[2] not in self.server.repositories:
            return self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        _, repository, action, name = route.groups()
        files = {f.name: f.read_bytes() for f in self.server.repositories[repository].iterdir()}
        listing = [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in files.items()
        ]
        if action in (None, "revision"):
            siblings = [{"rfilename": path} for path in files]
            return self._json({"id": repository, "sha": COMMIT, "siblings": siblings})
        if action in ("tree", "paths-info") and not name:
            return self._json(listing)
        if name not in files:
            return self._send(404, b"", {"X-Error-Code": "EntryNotFound"})
        self.server.fetched.add(f"{repository}/{name}")
        data, headers = files[name], {"ETag": hashlib.sha1(files[name]).hexdigest()}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._send(206, data[int(wanted[1]) : int(wanted[2]) + 1], headers)
        if self.command == "GET":
            if name in self.server.lost:
                return self._send(410, b"", {})
            self.server.downloads.append(name)
        return self._send(200, data, headers)

    do_HEAD = do_POST = do_GET

    def _json(self, content):
        self._send(200, json.dumps(content).encode(), {"Content-Type": "application/json"})

    def _send(self, status, body, headers):
        self.send_response(status)
        for key, value in (
            headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}
        ).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serve(repositories):
    """`repositories` maps hub ids to folders. `downloads` lists the files that were sent whole."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories, server.fetched = repositories, set()
        server.downloads, server.gated, server.lost = [], set(), set()
        Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
