"""A bucket on loopback that takes uploads in parts and TensorStore's requests, and fails on cue."""

from typing import Any, NamedTuple

from benchmarks.distant_server import DistantServer, Link, settings
from tests.stores.kinds import use_variables


class Request(NamedTuple):
    verb: str
    key: str
    query: dict[str, str]
    headers: Any
    body: bytes


class WholeBucket(DistantServer):
    """`script(request)` may give a status, a body and headers in place of the usual answer."""

    def __init__(self, tls=None):
        super().__init__(Link(0, 1e12, 1e12))
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests, self.script = [], lambda request: None

    def handle_error(self, *_):
        """A client may hang up once another of its requests has failed."""

    def answer(self, verb, key, query, headers, body):
        self.requests.append(request := Request(verb, key or "", query, headers, body))
        return self.script(request) or super().answer(verb, key, query, headers, body)

    def variables(self):
        return settings(self.server_port) | {"AWS_ENDPOINT_URL": self.url}

    def use(self, monkeypatch, **more):
        use_variables(monkeypatch, self.variables() | more)

    def hold(self, path, key):
        """Take in a local file or folder under a key."""
        for file in [path, *path.rglob("*")]:
            if file.is_file():
                self._put(key + str(file).removeprefix(str(path)), file.read_bytes())
