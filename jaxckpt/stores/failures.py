"""What obstore's errors mean, and which are worth another attempt.

obstore has a class for only a few failures, and an upload loses even that. The HTTP status and the
server's own code are always in the text.
"""

import errno
import re
import ssl

from jaxckpt.text import scrubbed

_STATUS = re.compile(r"status code: (\d{3})")
_NO_BUCKET = re.compile(r"NoSuchBucket|ContainerNotFound")
_IN_TRANSIT = re.compile(
    r"HTTP error|error response|error sending request|(?:request|response) body"
)
_SERVER_CODE = re.compile(r"<Code>(.{1,80}?)</Code>\s*(?:<Message>([^<\n]{0,200}))?")
_OTHER_REGION = re.compile(
    "redirect without LOCATION|AuthorizationHeaderMalformed|IllegalLocationConstraintException"
)
_TLS = re.compile(r"InvalidCertificate\(\s*(\w+)|(InvalidMessage|AlertReceived|PeerIncompatible)\(")
_AFTER_RETRIES = re.compile(r"after [1-9]\d* retries")
BAD_TOKEN = re.compile("ExpiredToken|InvalidToken|TokenRefreshRequired|RequestExpired")
"""S3 answers these with the status 400, though they are about rights."""
_SETTINGS = "Check the endpoint, the region and the credentials."


def is_wrong_region(error: Exception) -> bool:
    """Tell whether S3 has turned a request away because the bucket lies in another region."""
    return _OTHER_REGION.search(str(error)) is not None


def is_bare_refusal(error: Exception) -> bool:
    """Tell whether a request was refused with no reason, as a HEAD in the wrong region is."""
    return "status code: 400" in str(error) and _SERVER_CODE.search(str(error)) is None


def may_pass(error: OSError) -> bool:
    """Tell whether a failure is worth another attempt."""
    return isinstance(error, ConnectionError | TimeoutError) and error.errno != errno.EPROTO


def tls_failure(reason: str, cure: str, url: str) -> OSError:
    """Return the error for a connection that cannot be secured."""
    return ConnectionError(errno.EPROTO, f"The TLS connection fails: {reason}. {cure}", url)


def tls_failure_behind(error: BaseException, variable: str, url: str) -> OSError | None:
    """Return that error if a failure of a client in Python comes from TLS.

    `variable` is the one in which that client takes a certificate authority.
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

    A `FileNotFoundError` is no more than the server's claim.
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
    if tls := _TLS.search(text):
        if tls[1] is None:
            return tls_failure(tls[2], "Check that the endpoint speaks https://", url)
        cure = "If its authority is private, name its file in AWS_CA_BUNDLE (or AZURE_, GOOGLE_)"
        return tls_failure(f"the server's certificate is not trusted ({tls[1]})", cure, url)
    is_denied = status in (401, 403) or BAD_TOKEN.search(detail) is not None
    if is_denied and _AFTER_RETRIES.search(text):
        # obstore repeats a request with its first signature. A new one shows if rights are lacking.
        return TimeoutError(errno.ETIMEDOUT, f"The retries outlived a signature ({detail})", url)
    if is_denied or "credential provider" in text:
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
        return OSError(errno.EPROTO, f"The endpoint is not allowed. {cure}", url)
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
        return scrubbed(": ".join(part for part in found.groups() if part))
    return scrubbed(text.partition("\n")[0])[:300]
