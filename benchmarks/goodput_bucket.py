"""The distant bucket of `distant_server.py`, which here speaks Google's JSON API as well as S3.

Orbax stores arrays only in a folder or under `gs://`. Both protocols go through the same link.
"""

import contextlib
import json
import socket
import time
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

from benchmarks import distant_server
from benchmarks.distant_server import DistantServer, Link, Object

Answer = tuple[int, Any, dict[str, str]]
"""A status, a body and headers."""

_GOOGLE_PATHS = ("/storage/v1/", "/upload/storage/v1/", "/download/storage/v1/")


class Bucket(DistantServer):
    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self.RequestHandlerClass = _handler_for_both(self.RequestHandlerClass)
        self._connections: set[socket.socket] = set()
        self._cut: set[socket.socket] = set()

    def settings(self) -> dict[str, str]:
        """Return the environment that leads every client to this server, and nowhere else."""
        address = f"127.0.0.1:{self.server_port}"
        return distant_server.settings(self.server_port) | {
            # These are for TensorStore, which moves Orbax's arrays.
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy",
            # These are for gcsfs, which moves Orbax's other files.
            "STORAGE_EMULATOR_HOST": f"http://{address}",
            "FSSPEC_GS_TOKEN": "anon",
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            # Both would otherwise ask Google's metadata server what machine they are on.
            "GCSFS_NO_TELEMETRY": "true",
            "NO_GCE_CHECK": "true",
            "GCE_METADATA_HOST": address,
            "GCE_METADATA_ROOT": address,
            "GCE_METADATA_IP": address,
        }

    def process_request(self, request: Any, client_address: Any) -> None:
        self._connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self._connections.discard(request)
        super().shutdown_request(request)

    def cut_connections(self) -> None:
        """End every request under way.

        The kernel goes on sending what a killed process had written to a socket. That is seconds
        of this link, and a host that has died sends nothing.
        """
        self._cut = self._connections.copy()

    def is_cut(self, connection: socket.socket) -> bool:
        return connection in self._cut

    def answer_google(self, verb: str, path: str, headers: Any, body: bytearray) -> Answer:
        url = urlsplit(path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        _, has_objects, name = url.path.partition("/b/bucket/o")
        key = query.get("name", unquote(name.removeprefix("/")))
        if not has_objects:
            return _json({"name": "bucket"})
        if not key:
            return self._list_google(query)
        if query.get("uploadType") == "resumable":
            # gcsfs sends the bytes to this address next. Orbax's small files need one request.
            target = f"{url.path}?uploadType=media&name={quote(key, safe='')}"
            return 200, b"", {"Location": f"http://127.0.0.1:{self.server_port}{target}"}
        if query.get("uploadType") == "multipart":
            boundary = body.partition(b"\n")[0]
            body = body.split(b"\n\n", 2)[2].removesuffix(b"\n" + boundary + b"--")
        with self.lock:
            return self._on_object(verb, key, query, headers, body)

    def _on_object(
        self, verb: str, key: str, query: dict[str, str], headers: Any, body: bytearray
    ) -> Answer:
        found = self.objects.get(key)
        generation = "0" if found is None else _generation(found)
        if found is None and verb != "POST":
            return _failure(404)
        if query.get("ifGenerationMatch", generation) != generation:
            return _failure(412)
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}
        if verb == "POST":
            self._put(key, body)
            return _json(_description(key, self.objects[key]))
        if verb == "DELETE":
            del self.objects[key]
            return 204, b"", {}
        if query.get("alt") != "media":
            return _json(_description(key, found))
        status, data, about = self._get(found, headers["Range"])
        return status, data, about | {"x-goog-generation": generation}

    def _list_google(self, query: dict[str, str]) -> Answer:
        prefix = query.get("prefix", "")
        items = []
        folders = set()
        for key, found in sorted(self.objects.copy().items()):
            is_past_end = "endOffset" in query and key >= query["endOffset"]
            if not key.startswith(prefix) or key < query.get("startOffset", "") or is_past_end:
                continue
            first, slash, _ = key.removeprefix(prefix).partition("/")
            if slash and "delimiter" in query:
                folders.add(f"{prefix}{first}/")
            else:
                items.append(_description(key, found))
        return _json({"kind": "storage#objects", "items": items, "prefixes": sorted(folders)})


def _handler_for_both(s3_handler: Any) -> type:
    class Handler(s3_handler):
        def respond(self) -> None:
            if not self.path.startswith(_GOOGLE_PATHS):
                super().respond()
                return
            started = time.monotonic()
            time.sleep(self.server.link.latency)
            body = bytearray(int(self.headers.get("Content-Length", 0)))
            if all(self.rfile.readinto(part) == len(part) for part in self.server.paced(body)):
                answer = self.server.answer_google(self.command, self.path, self.headers, body)
                self._send(*answer, self.command, started)

        def handle(self) -> None:
            self.rfile = _Cuttable(self.rfile, self)
            with contextlib.suppress(ConnectionError):  # The clients get killed.
                super().handle()

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

    return Handler


class _Cuttable:
    """The stream of a connection's requests, which gives no more of a body once it is cut."""

    def __init__(self, stream: Any, handler: Any) -> None:
        self._stream = stream
        self._handler = handler

    def readinto(self, buffer: memoryview) -> int:
        if self._handler.server.is_cut(self._handler.connection):
            raise ConnectionAbortedError
        return self._stream.readinto(buffer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _generation(found: Object) -> str:
    """Return an object's generation. Google keeps 0 for an object that is not there."""
    return str(int(found.etag.strip('"')) + 1)


def _description(key: str, found: Object) -> dict[str, str]:
    date = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(found.modified))
    return {
        "kind": "storage#object",
        "bucket": "bucket",
        "name": key,
        "size": str(len(found.data)),
        "generation": _generation(found),
        "timeCreated": date,
        "updated": date,
    }


def _json(content: Any, status: int = 200) -> Answer:
    return status, json.dumps(content).encode(), {"Content-Type": "application/json"}


def _failure(status: int) -> Answer:
    return _json({"error": {"code": status, "message": "Refused"}}, status)
