"""A connection to one bucket: obstore's clients, and retries."""

import contextlib
import dataclasses
import functools
import os
import random
import re
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from jaxckpt.errors import UnsupportedError
from jaxckpt.limits import Limit
from jaxckpt.stores import credentials, failures
from jaxckpt.stores.settings import Settings, environment_for
from jaxckpt.stores.window import Window

T = TypeVar("T")

RETRY_SECONDS = Limit("JAXCKPT_RETRY_SECONDS", 180, "seconds")
_FIRST_CONTACT = 20
"""A bucket that has never answered gets only these seconds: the settings are most likely wrong."""
_LONGEST_PAUSE = 5.0
_SIGNATURE_LASTS = 600.0
"""S3 takes a signature for 15 minutes, less whatever the two clocks differ by."""
_first_user: dict[str, int] = {}


class Retrier:
    """Repeats the requests to one server."""

    has_answered = False

    def repeat(self, operation: Callable[[], T]) -> T:
        """Run an operation until it has an answer, or `RETRY_SECONDS` have passed."""
        started = time.monotonic()
        pause = 0.1
        while True:
            try:
                return operation()
            except OSError as error:
                if not failures.may_pass(error):
                    raise
                retry_seconds = RETRY_SECONDS.value
                if not self.has_answered and RETRY_SECONDS.variable not in os.environ:
                    retry_seconds = _FIRST_CONTACT
                left = started + retry_seconds - time.monotonic()
                if left <= 0:
                    raise
            # The module's own generator would disturb a stream that the user has seeded.
            time.sleep(min(left, pause * random.SystemRandom().uniform(0.5, 1)))
            pause = min(2 * pause, _LONGEST_PAUSE)


class Bucket:
    """The clients of one bucket.

    obstore's retries cannot be interrupted, keep their first signature, and would send a manifest
    twice without looking. So `client` makes one attempt, and `call` repeats it. Only obstore can
    repeat one part of an upload, and so the uploaders retry by themselves.

    Attributes:
        brief_uploader: It soon gives up, for an upload that can start again.
        uploader: It goes on for as long as its signature lasts.
        needs_rmdir: Whether an emptied folder stays until it is deleted, if that is known yet.
    """

    def __init__(
        self, url: str, open_clients: Callable[..., list[Any]], settings: Settings | None = None
    ) -> None:
        """`open_clients` returns the client, and then the uploaders from brief to patient."""
        self.url = url
        self._open_clients = open_clients
        self._use(settings)
        self._retrier = Retrier()
        self.uploads = Window(128 << 20, 512 << 20)
        self.downloads = Window(128 << 20, 192 << 20)
        self.needs_rmdir: bool | None = None

    def _use(self, settings: Settings | None) -> None:
        arguments = settings.for_obstore() if settings else {}
        clients = self._open_clients(**arguments)
        self.settings = settings or Settings(self.url)
        self.client = clients[0]
        self.brief_uploader = clients[1]
        self.uploader = clients[-1]

    def once(self, key: str, operation: Callable[[], T]) -> T:
        """Run an operation of obstore, and raise its failure as an `OSError` with the key's URL."""
        from obstore.exceptions import BaseError

        # obstore starts its threads once, at its first request, and a fork does not copy them.
        if _first_user.setdefault("process", os.getpid()) != os.getpid():
            raise UnsupportedError(
                f"{self.url} cannot be used in a process that was forked after a request to a "
                'bucket. Start it with multiprocessing.get_context("spawn").'
            )
        client = self.client
        try:
            result = operation()
        except (BaseError, OSError, NotImplementedError) as error:
            if getattr(error, "filename", None):
                raise
            is_unexplained = failures.is_bare_refusal(error) and not self._retrier.has_answered
            if (failures.is_wrong_region(error) or is_unexplained) and self._follow_region(client):
                return self.once(key, operation)
            hint = credentials.hint(self.url)
            raise failures.translate(error, f"{self.url}/{key}", hint) from None
        self._retrier.has_answered = True
        return result

    def _follow_region(self, refused: Any) -> bool:
        """Move to the region that S3 names for the bucket. Tell whether there is a new client."""
        import requests

        settings = self.settings
        if self.client is refused and settings.scheme == "s3":
            # obstore drops the header that names the region. S3 gives it to anyone who asks.
            with contextlib.suppress(OSError):
                way = settings.for_requests()
                answer = requests.head(settings.address, timeout=_FIRST_CONTACT, **way)
                found = answer.headers.get("x-amz-bucket-region", "")
                if found != settings.region and re.fullmatch("[a-z0-9-]+", found):
                    self._use(dataclasses.replace(settings, found_region=found))
        return self.client is not refused

    def call(self, key: str, operation: Callable[[], T]) -> T:
        """Run an operation that is safe to repeat, until it has an answer or the time is up."""
        return self.repeat(lambda: self.once(key, operation))

    def repeat(self, attempt: Callable[[], T]) -> T:
        """Like `call`, for an attempt that already raises its failures as ours."""
        return self._retrier.repeat(attempt)


def connect(scheme: str, name: str) -> Bucket:
    """Return a bucket under the present environment. No request is made."""
    return _connect(f"{scheme}://{name}", environment_for(scheme), RETRY_SECONDS.value)


@functools.lru_cache(maxsize=16)
def _connect(url: str, variables: frozenset[tuple[str, str]], retry_seconds: int) -> Bucket:
    try:
        from obstore.exceptions import BaseError
        from obstore.store import from_url
    except ImportError:
        raise UnsupportedError(
            f"{url} needs obstore, which the extra `cloud` brings: pip install "
            "'obstore>=0.12,<0.13'"
        ) from None
    longest = min(retry_seconds, _SIGNATURE_LASTS)
    retries: list[Any] = [{"max_retries": 0}, _retrying(longest / 10), _retrying(longest)]

    def open_clients(**arguments: Any) -> list[Any]:
        return [from_url(url, retry_config=retry, **arguments) for retry in retries]

    settings = Settings(url, dict(variables), credentials.from_vendor(url))
    try:
        return Bucket(url, open_clients, settings)
    except UnsupportedError:
        raise
    except (BaseError, ValueError) as error:
        reason = failures.first_line(error)
        raise UnsupportedError(
            f"{url} cannot be opened: {reason}. Check the URL and the {settings.prefix} "
            "variables of the environment."
        ) from None


def _retrying(seconds: float) -> dict[str, Any]:
    pause = min(_LONGEST_PAUSE, max(0.1, seconds / 3))
    return {
        "max_retries": 10_000,
        "retry_timeout": timedelta(seconds=seconds),
        "backoff": {"max_backoff": timedelta(seconds=pause)},
    }
