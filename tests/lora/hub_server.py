"""Enough of the Hugging Face Hub, on loopback, for the real client to download from."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # (repository, branch or commit): (commit, files)
        self.tokens, self.requests = {}, []
        self.failing = {}  # A status by file name; "" is the listing, and "*" everything.
        self.missing_status = 404  # Some mirrors answer 403.
        self.before_download = lambda name: None  # Its answer is settled by then.
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def publish(self, repository, folder, branch="main"):
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        for revision in branch, commit:
            self.revisions[repository, revision] = commit, files
        return commit

    def downloads(self):
        return {name for method, name in self.requests if method == "GET" and name}


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path, hub = urlsplit(self.path).path, self.server
        found = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/([^/]+))?()", path)
        found = found or re.fullmatch(r"/api/models/([^/]+/[^/]+)/tree/([^/]+)()", path)
        found = found or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        if not found:
            return self._answer(404, {})
        repository, revision, name = found[1], unquote(found[2] or "main"), unquote(found[3])
        hub.requests.append((self.command, name))
        if status := hub.failing.get(name) or hub.failing.get("*"):
            return self._answer(status, {})
        token = hub.tokens.get(repository)
        is_allowed = token is None or self.headers["Authorization"] == f"Bearer {token}"
        if not is_allowed or (repository, "main") not in hub.revisions:
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        if (repository, revision) not in hub.revisions:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.revisions[repository, revision]
        if self.command == "GET":
            hub.before_download(name)
        if not name:
            siblings = [{"rfilename": file} for file in files]
            listing = {"id": repository, "sha": commit, "siblings": siblings}
            if "/tree/" in path:
                listing = [
                    {"type": "file", "path": file, "size": len(content), "oid": commit}
                    for file, content in files.items()
                ]
            return self._answer(200, {}, json.dumps(listing).encode())
        if name not in files and hub.missing_status != 404:
            return self._answer(hub.missing_status, {})
        if name not in files:
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        etag = hashlib.sha256(files[name]).hexdigest()
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, files[name])

    do_GET = do_HEAD

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
