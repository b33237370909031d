"""What obstore's errors mean, and which are worth another attempt.

obstore has a class for only a few failures, and an upload loses even that. The HTTP status and the
server's own code are always in the text, so this module reads the text, and no other does.

That text is no part of obstore's API. tests/stores/test_failures.py provokes each case from the
real library, and pyproject.toml admits only the versions with which those tests pass.
"""

import errno
import re
import ssl

from jaxckpt.text import scrubbed

# obstore's own words.
_STATUS = re.compile(r"status code: (\d{3})")
_AFTER_RETRIES = re.compile(r"after [1-9]\d* retries")
_IN_TRANSIT = re.compile("HTTP error|error response")
"""The connection has failed, or S3 has put an error into an answer with the status 200."""
_FROM_PROVIDER = "credential provider"
_SCHEME_REFUSED = "builder error"

# The names of Rust's errors. They come after the first line, which is all that the last request
# of an upload reports.
_BAD_CERTIFICATE = re.compile(r"InvalidCertificate\(\s*(\w+)")
_BAD_HANDSHAKE = re.compile(r"(InvalidMessage|AlertReceived|PeerIncompatible)\(")

# What obstore quotes of the server's answer, or of an error in google-auth or botocore.
_SERVER_CODE = re.compile(r"<Code>(.{1,80}?)</Code>\s*(?:<Message>([^<\n]{0,200}))?")
_NO_BUCKET = re.compile("NoSuchBucket|ContainerNotFound")
_PROVIDER_OFFLINE = re.compile("TransportError|ConnectionError")
BAD_TOKEN = re.compile("ExpiredToken|InvalidToken|TokenRefreshRequired|RequestExpired")
"""S3 answers these with the status 400, though they are about rights."""

# In these two, the first pattern is obstore's and the others are a server's codes.
_TIMEOUT = re.compile("kind: Timeout|RequestTimeout|OperationTimedOut")
_OTHER_REGION = re.compile(
    "redirect without LOCATION|AuthorizationHeaderMalformed|IllegalLocationConstraintException"
)

_SETTINGS = "Check the endpoint, the region and the credentials."


def is_wrong_region(error: Exception) -> bool:
    """Tell whether S3 has turned a request away because the bucket lies in another region."""
    return _OTHER_REGION.search(str(error)) is not None


def is_bare_refusal(error: Exception) -> bool:
    """Tell whether a request was refused with no reason, as a HEAD in the wrong region is."""
    text = str(error)
    return _status(text) == 400 and _SERVER_CODE.search(text) is None


def may_pass(error: OSError) -> bool:
    """Tell whether a failure is worth another attempt."""
    return isinstance(error, ConnectionError | TimeoutError) and error.errno != errno.EPROTO


def tls_failure(reason: str, cure: str, url: str) -> OSError:
    """Return the error for a connection that cannot be secured."""
    return ConnectionError(errno.EPROTO, f"The TLS connection fails: {reason}. {cure}", url)


def tls_failure_behind(error: BaseException, variable: str, url: str) -> OSError | None:
    """Return a `tls_failure` if the failure of a client written in Python was caused by TLS.

    `variable` is the environment variable in which that client takes a certificate authority.
    """
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    # These two only say that the connection was cut.
    if cause is None or isinstance(cause, ssl.SSLEOFError | ssl.SSLZeroReturnError):
        return None
    if isinstance(cause, ssl.SSLCertVerificationError):
        reason = f"the server's certificate is not trusted ({cause.verify_message})"
        return tls_failure(reason, f"If its authority is private, name its file in {variable}", url)
    return tls_failure(str(cause.reason), "Check that the server speaks https://", url)


def translate(error: Exception, url: str, hint: str = "") -> OSError:
    """Return the `OSError` for a failure of obstore at a URL.

    A `FileNotFoundError` is no more than the server's claim: a proxy whose server is down answers
    404 too. `hint` is added to the errors that wrong settings may have caused.
    """
    from obstore.exceptions import AlreadyExistsError, PreconditionError

    text = str(error)
    status = _status(text)
    detail = _detail(text)
    advice = f"{_SETTINGS}{hint}"

    if _NO_BUCKET.search(text):
        return no_bucket(url)
    if status == 404 or isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, "No such object", url)
    if _FROM_PROVIDER in text and _PROVIDER_OFFLINE.search(text):
        return ConnectionError(errno.EHOSTUNREACH, f"No token could be fetched ({detail})", url)

    certificate = _BAD_CERTIFICATE.search(text)
    if certificate:
        cure = "If its authority is private, name its file in AWS_CA_BUNDLE (or AZURE_, GOOGLE_)"
        return tls_failure(f"the server's certificate is not trusted ({certificate[1]})", cure, url)
    handshake = _BAD_HANDSHAKE.search(text)
    if handshake:
        return tls_failure(handshake[1], "Check that the endpoint speaks https://", url)

    is_denied = status in (401, 403) or BAD_TOKEN.search(detail) is not None
    if is_denied and _AFTER_RETRIES.search(text):
        # obstore repeats a request under its first signature, which expires. Only an attempt with
        # a new signature shows whether rights are lacking, so this failure is worth another one.
        return TimeoutError(errno.ETIMEDOUT, f"The retries outlived a signature ({detail})", url)
    if is_denied or _FROM_PROVIDER in text:
        return PermissionError(errno.EACCES, f"Access denied ({detail}). {advice}", url)

    if status in (304, 412) or isinstance(error, AlreadyExistsError | PreconditionError):
        # S3 gives this code to a write that races another, whose outcome is still open.
        if "ConditionalRequestConflict" in text:
            return ConnectionError(errno.EBUSY, detail, url)
        return FileExistsError(errno.EEXIST, "The object exists", url)
    if status == 507 or "QuotaExceeded" in text:
        return OSError(errno.ENOSPC, f"The bucket is full ({detail})", url)
    if _SCHEME_REFUSED in text:
        cure = "It needs https://, or http:// and AWS_ALLOW_HTTP=true (or AZURE_, GOOGLE_)."
        return OSError(errno.EPROTO, f"The endpoint is not allowed. {cure}", url)
    if status == 408 or _TIMEOUT.search(text):
        return TimeoutError(errno.ETIMEDOUT, f"No answer in time ({detail}). {advice}", url)
    if status == 501 or isinstance(error, NotImplementedError):
        return OSError(errno.ENOSYS, detail, url)
    if status == 429 or status >= 500 or (not status and _IN_TRANSIT.search(text)):
        reason = f"The object store is not available ({detail}). {advice}"
        return ConnectionError(errno.EHOSTUNREACH, reason, url)
    return OSError(errno.EIO, detail, url)


def no_bucket(url: str) -> OSError:
    """Return the error for a missing bucket. It must not pass for a checkpoint yet to be saved."""
    return OSError(
        errno.ENXIO, "No such bucket. Create it, or check its name and the endpoint", url
    )


def first_line(error: Exception | str) -> str:
    """Return obstore's message without secrets, and without the dump of Rust's values after it."""
    return scrubbed(str(error).partition("\n")[0])


def _status(text: str) -> int:
    """Return the HTTP status that the server answered with, or 0 if the text names none."""
    match = _STATUS.search(text)
    return int(match[1]) if match else 0


def _detail(text: str) -> str:
    """Return the server's own code and message if it sent them, and otherwise obstore's message."""
    match = _SERVER_CODE.search(text)
    if match:
        return scrubbed(": ".join(part for part in match.groups() if part))
    return first_line(text)[:300]
