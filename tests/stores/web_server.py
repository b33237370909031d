"""A web server on loopback for a folder. It can also stand in for Hugging Face's hub."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.stores.servers import HOST


class WebServer(ThreadingHTTPServer):
    """`script(path, query)` may give a status and a body in place of the usual answer.

    As the hub, it has one repository, whose commit N is the subfolder of that name.
    """

    def __init__(self, folder):
        super().__init__((HOST, 0), _Handler)
        self.folder, self.url = folder, f"http://{HOST}:{self.server_port}"
        self.requests, self.sent, self.takes_ranges, self.commit = [], 0, True, "a" * 40
        self.tells_version = True
        self.script = lambda path, query: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may hang up once it has seen enough."""

    def answer(self, path, span):
        if re.fullmatch(r"/api/models/org/name(/revision/\w+)?", path):
            return 200, json.dumps({"id": "org/name", "sha": self.commit}).encode(), {}
        if match := re.fullmatch(r"/api/models/org/name/tree/(\w+)/?", path):
            return 200, json.dumps(self.tree(self.folder / match[1])).encode(), {}
        if path.startswith("/api/"):
            return 404, b"", {"X-Error-Code": "RepoNotFound"}
        file = self.folder / path.removeprefix("/org/name/resolve").lstrip("/")
        if file.is_dir():
            return 200, b"<!DOCTYPE html><html>Index</html>", {"Content-Type": "text/html"}
        if not file.is_file():
            return 404, b"", {}
        data = file.read_bytes()
        etag, commit = hashlib.sha1(data).hexdigest(), "".join(path.split("/")[4:5])
        about = {"ETag": f'"{etag}"', "X-Repo-Commit": commit} if self.tells_version else {}
        if not (span and self.takes_ranges):
            return 200, data, about
        first, last = span.removeprefix("bytes=").split("-")
        part = data[int(first) : int(last or len(data)) + 1]
        shown = f"{first}-{int(first) + len(part) - 1}" if part else "*"
        return 206 if part else 416, part, about | {"Content-Range": f"bytes {shown}/{len(data)}"}

    def tree(self, top):
        files = (file for file in top.rglob("*") if file.is_file())
        return [
            {"type": "file", "path": str(f.relative_to(top)), "size": f.stat().st_size, "oid": oid}
            for f in files
            if (oid := hashlib.sha1(f.read_bytes()).hexdigest())
        ]


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        server, url = self.server, urlsplit(self.path)
        server.requests.append((self.command, url.path, self.headers["Authorization"]))
        answer = server.script(url.path, url.query)
        status, data, headers = answer or server.answer(unquote(url.path), self.headers["Range"])
        self.send_response(status)
        for name, value in ({"Content-Length": len(data)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            server.sent += len(data)
            self.wfile.write(data)

    do_GET = do_HEAD = respond

    def log_message(self, *_):
        pass
