"""A bucket on loopback that behaves like S3 from a large host, scaled down.

Each request waits, and moves its bytes at a limited rate, and all requests share one link.
`python -m benchmarks.distant_server` prints its port, and serves until its input ends.
"""

import dataclasses
import email.utils
import itertools
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape, unescape

_CHUNK = 256 << 10
_PAGE = 1000


@dataclasses.dataclass(frozen=True)
class Link:
    """Seconds of delay, the bytes a second of one request, and those of all together."""

    latency: float = 0.040
    request_rate: float = 4e6
    rate: float = 250e6


class Object(NamedTuple):
    data: bytes | bytearray
    etag: str
    modified: float


def settings(port):
    """Return the environment that leads each S3 client to the server, and nowhere else."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ALLOW_HTTP": "true",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }


def _error(status, code):
    return status, f"<Error><Code>{code}</Code></Error>".encode(), {}


def _xml(tag, *content):
    return 200, f"<{tag}>{''.join(content)}</{tag}>".encode(), {}


class DistantServer(ThreadingHTTPServer):
    """`refuse(verb, others)` may give a status, where `others` counts the requests under way."""

    request_queue_size = 1024

    def __init__(self, link):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.link, self.objects, self.log = link, {}, []
        self.bytes_sent = 0
        self.refuse = lambda verb, others: None
        self.lock, self.under_way = threading.Lock(), 0
        self._uploads, self._numbers, self._link_free = {}, itertools.count(), 0.0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def in_series(self):
        """Return the length of the longest chain of requests that do not overlap."""
        length, free = 0, 0.0
        for _, start, end in sorted(self.log, key=lambda request: request[2]):
            if start >= free:
                length, free = length + 1, end
        return length

    def paced(self, data):
        """Yield the parts of a buffer, each when its request and the link have had time for it."""
        view, started = memoryview(data), time.monotonic()
        for offset in range(0, len(view), _CHUNK):
            part = view[offset : offset + _CHUNK]
            with self.lock:
                free = max(self._link_free, time.monotonic()) + len(part) / self.link.rate
                self._link_free = free
            due = max(free, started + (offset + len(part)) / self.link.request_rate)
            time.sleep(max(0, due - time.monotonic()))
            yield part

    def answer(self, verb, key, query, headers, body):
        if verb == "LIST":
            return self._list(query)
        if "uploads" in query or "uploadId" in query:
            return self._in_parts(verb, key, query, body)
        if verb == "POST":
            keys = re.findall("<Key>(.*?)</Key>", body.decode())
            for one in keys:
                self.objects.pop(unescape(one), None)
            return _xml("DeleteResult", *(f"<Deleted><Key>{k}</Key></Deleted>" for k in keys))
        if verb == "DELETE":
            self.objects.pop(key, None)
            return 204, b"", {}
        if verb == "PUT" and headers["If-None-Match"] == "*" and key in self.objects:
            return _error(412, "PreconditionFailed")
        if verb == "PUT" and not (original := headers["x-amz-copy-source"]):
            return 200, b"", {"ETag": self._put(key, body)}
        wanted = unquote(original).lstrip("/").partition("/")[2] if verb == "PUT" else key
        if (found := self.objects.get(wanted)) is None:
            return _error(404, "NoSuchKey")
        if verb == "PUT":
            return _xml("CopyObjectResult", f"<ETag>{self._put(key, found.data)}</ETag>")
        return self._get(found, headers["Range"])

    def _put(self, key, data):
        self.objects[key] = found = Object(data, f'"{next(self._numbers)}"', time.time())
        return found.etag

    def _get(self, found, span):
        date = email.utils.formatdate(found.modified, usegmt=True)
        about = {"ETag": found.etag, "Last-Modified": date}
        if not span:
            return 200, found.data, about
        first, last = span.removeprefix("bytes=").split("-")
        part = memoryview(found.data)[int(first) : int(last or len(found.data)) + 1]
        about["Content-Range"] = f"bytes {first}-{int(first) + len(part) - 1}/{len(found.data)}"
        return (206, part, about) if part else _error(416, "InvalidRange")

    def _in_parts(self, verb, key, query, body):
        if "uploads" in query:
            self._uploads[name := str(next(self._numbers))] = {}
            return _xml("InitiateMultipartUploadResult", f"<UploadId>{name}</UploadId>")
        if (name := query["uploadId"]) not in self._uploads:
            return _error(404, "NoSuchUpload")
        if verb == "PUT":
            self._uploads[name][int(query["partNumber"])] = body
            return 200, b"", {"ETag": f'"{query["partNumber"]}"'}
        parts = self._uploads.pop(name)
        if verb == "DELETE":
            return 204, b"", {}
        etag = self._put(key, b"".join(parts[number] for number in sorted(parts)))
        return _xml("CompleteMultipartUploadResult", f"<ETag>{etag}</ETag>")

    def _list(self, query):
        prefix, items = query.get("prefix", ""), {}
        for key, found in self.objects.copy().items():
            first, slash, _ = key.removeprefix(prefix).partition("/")
            if key.startswith(prefix) and slash and query.get("delimiter"):
                name = f"{prefix}{first}/"
                items[name] = f"<CommonPrefixes><Prefix>{escape(name)}</Prefix></CommonPrefixes>"
            elif key.startswith(prefix):
                date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(found.modified))
                items[key] = (
                    f"<Contents><Key>{escape(key)}</Key><Size>{len(found.data)}</Size>"
                    f"<LastModified>{date}</LastModified></Contents>"
                )
        names = sorted(name for name in items if name > query.get("continuation-token", ""))
        page = sorted(items[name] for name in names[:_PAGE])
        if len(names) > _PAGE:
            page.append(f"<NextContinuationToken>{names[_PAGE - 1]}</NextContinuationToken>")
        return _xml("ListBucketResult", *page)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        server, url, started = self.server, urlsplit(self.path), time.monotonic()
        query = {name: one[0] for name, one in parse_qs(url.query, keep_blank_values=True).items()}
        verb = "LIST" if "list-type" in query else self.command
        with server.lock:
            refusal = server.refuse(verb, server.under_way)
            server.under_way += 1
        try:
            time.sleep(server.link.latency)
            body = bytearray(int(self.headers.get("Content-Length", 0)))
            if not all(self.rfile.readinto(part) == len(part) for part in server.paced(body)):
                return
            key = unquote(url.path)[1:].partition("/")[2]
            if refusal:
                self._send(*_error(refusal, "SlowDown"), verb, started)
            else:
                self._send(*server.answer(verb, key, query, self.headers, body), verb, started)
        finally:
            with server.lock:
                server.under_way -= 1

    def _send(self, status, data, headers, verb, started):
        self.server.log.append((verb, started, time.monotonic()))
        with self.server.lock:
            self.server.bytes_sent += 0 if verb == "HEAD" else len(data)
        self.send_response(status)
        for name, value in ({"Content-Length": len(data)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        for part in self.server.paced(b"" if verb == "HEAD" else data):
            self.wfile.write(part)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    with DistantServer(Link()) as running:
        print(running.server_port, flush=True)
        sys.stdin.read()
