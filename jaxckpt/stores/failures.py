"""What obstore's errors mean, and which are worth another attempt.

obstore has a class for only a few failures, and an upload loses even that. The HTTP status and the
server's own code are always in the text.
"""

import errno
import re

_STATUS = re.compile(r"status code: (\d{3})")
_NO_BUCKET = re.compile(r"NoSuchBucket|ContainerNotFound")
_IN_TRANSIT = re.compile(
    r"HTTP error|error response|error sending request|(?:request|response) body"
)
_SERVER_CODE = re.compile(r"<Code>(.{1,80}?)</Code>\s*(?:<Message>([^<\n]{0,200}))?")
_QUERY = re.compile(r"(https?://[^\s?]*)\?\S*")
_SETTINGS = "Check the endpoint, the region and the credentials."


def is_wrong_region(error: Exception) -> bool:
    """Tell whether S3 has turned a request away because the bucket lies in another region."""
    return bool(re.search("redirect without LOCATION|AuthorizationHeaderMalformed", str(error)))


def translate(error: Exception, url: str, hint: str = "") -> OSError:
    """Return the `OSError` for a failure of obstore at a URL.

    Only a `ConnectionError` or `TimeoutError` may pass with time. A `FileNotFoundError` is no more
    than the server's claim.
    """
    text = str(error)
    status = int(found[1]) if (found := _STATUS.search(text)) else 0
    detail = _detail(text)
    if _NO_BUCKET.search(text):
        return no_bucket(url)
    if status == 404 or isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, "No such object", url)
    if "credential provider" in text and re.search("TransportError|ConnectionError", text):
        return ConnectionError(errno.EHOSTUNREACH, f"No token could be fetched ({detail})", url)
    if status in (401, 403) or "credential provider" in text:
        return PermissionError(errno.EACCES, f"Access denied ({detail}). {_SETTINGS}{hint}", url)
    if status in (304, 412) or re.search(
        "AlreadyExists|Precondition", type(error).__name__ + detail
    ):
        # S3 answers 409 to a create that races another, whose outcome is still open.
        if "ConditionalRequestConflict" not in text:
            return FileExistsError(errno.EEXIST, "The object exists", url)
        return ConnectionError(errno.EBUSY, detail, url)
    if status == 507 or "QuotaExceeded" in text:
        return OSError(errno.ENOSPC, f"The bucket is full ({detail})", url)
    if "BadScheme" in text or "builder error" in text:
        cure = "It needs https://, or http:// and AWS_ALLOW_HTTP=true (or AZURE_, GOOGLE_)."
        return OSError(errno.EINVAL, f"The endpoint is not allowed. {cure}", url)
    if status == 408 or "RequestTimeout" in detail or re.search(r"TimedOut|kind: Timeout", text):
        return TimeoutError(
            errno.ETIMEDOUT, f"No answer in time ({detail}). {_SETTINGS}{hint}", url
        )
    if (
        status == 429
        or (status >= 500 and status != 501)
        or (not status and _IN_TRANSIT.search(text))
    ):
        reason = f"The object store is not available ({detail}). {_SETTINGS}{hint}"
        return ConnectionError(errno.EHOSTUNREACH, reason, url)
    if status == 501 or isinstance(error, NotImplementedError):
        return OSError(errno.ENOSYS, detail, url)
    return OSError(errno.EIO, detail, url)


def no_bucket(url: str) -> OSError:
    """Return the error for a missing bucket. It must not pass for a checkpoint yet to be saved."""
    return OSError(
        errno.ENXIO, "No such bucket. Create it, or check its name and the endpoint", url
    )


def _detail(text: str) -> str:
    if found := _SERVER_CODE.search(text):
        return ": ".join(part for part in found.groups() if part)
    # A URL's query may hold a signature or a token.
    return _QUERY.sub(r"\1", text.partition("\n")[0])[:300]
