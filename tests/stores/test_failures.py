"""Each case in which we read obstore's error text, provoked from the real library on loopback.

These tests must pass with a new obstore before its upper bound in pyproject.toml is raised.
"""

import contextlib
import errno
import socket
import ssl
import threading
from datetime import timedelta

import botocore.exceptions
import google.auth.exceptions
import obstore
import pytest
from obstore.exceptions import BaseError
from obstore.store import MemoryStore, from_url

import jaxckpt
from jaxckpt.stores import failures
from tests.stores import servers
from tests.stores.kinds import use_variables
from tests.stores.scripted import ScriptedServer, error
from tests.stores.test_tls import private  # noqa: F401

URL = "s3://bucket/key"
HINT = " A hint."
ADVICE = f"Check the endpoint, the region and the credentials.{HINT}"


@pytest.fixture(scope="module")
def server():
    with ScriptedServer() as server, pytest.MonkeyPatch.context() as patch:
        port = server.server_port
        variables = servers.s3_variables(port) | servers.google_variables(port)
        use_variables(patch, variables | servers.azure_variables(port))
        yield server


@pytest.fixture(scope="module")
def s3(server):
    return client()


def client(scheme="s3", retries=0, **settings):
    pause = timedelta(milliseconds=1)
    retry = {"max_retries": retries, "backoff": {"init_backoff": pause, "max_backoff": pause}}
    return from_url(f"{scheme}://bucket", retry_config=retry, **settings)


def get(store):
    store.get("key").bytes()


def head(store):
    store.head("key")


def listing(store):
    store.list_with_delimiter()


def create(store):
    store.put("key", b"data", mode="create")


def update(store):
    store.put("key", b"data", mode={"e_tag": "older"})


def copy(store):
    store.copy("other", "key")


def upload(store):
    """obstore raises a failure of `close` as a plain `OSError`, with its first line alone."""
    writer = obstore.open_writer(store, "key")
    writer.write(b"data")
    writer.close()


def raised(request, store):
    """Return obstore's error, which must be of a class that `Bucket.once` catches."""
    with pytest.raises((BaseError, OSError, NotImplementedError)) as caught:
        request(store)
    return caught.value


def assert_means(failure, kind, number, words):
    translated = failures.translate(failure, URL, HINT)
    assert (type(translated), translated.errno) == (kind, number), str(failure)
    assert words in translated.strerror
    assert translated.filename == URL
    return translated


CUT_SHORT = (
    200,
    b"da",
    {"Content-Length": 4, "ETag": "tag", "Last-Modified": "Fri, 01 Jan 2100 00:00:00 GMT"},
)
WITH_MESSAGE = 400, b"<Error><Code>Odd</Code>\n <Message>It is so</Message></Error>", {}

ANSWERS = {
    "no bucket": (error(404, "NoSuchBucket"), OSError, errno.ENXIO, "No such bucket"),
    "404": (error(404), FileNotFoundError, errno.ENOENT, "No such object"),
    "401": (error(401), PermissionError, errno.EACCES, ADVICE),
    "403": (error(403, "AccessDenied"), PermissionError, errno.EACCES, "(AccessDenied)"),
    "expired token": (error(400, "ExpiredToken"), PermissionError, errno.EACCES, "denied"),
    "invalid token": (error(400, "InvalidToken"), PermissionError, errno.EACCES, "denied"),
    "old token": (error(400, "TokenRefreshRequired"), PermissionError, errno.EACCES, "denied"),
    "old request": (error(400, "RequestExpired"), PermissionError, errno.EACCES, "denied"),
    "507": (error(507), OSError, errno.ENOSPC, "full"),
    "quota": (error(400, "QuotaExceeded"), OSError, errno.ENOSPC, "full (QuotaExceeded)"),
    "408": (error(408), TimeoutError, errno.ETIMEDOUT, ADVICE),
    "slow client": (error(400, "RequestTimeout"), TimeoutError, errno.ETIMEDOUT, "No answer"),
    "429": (error(429), ConnectionError, errno.EHOSTUNREACH, ADVICE),
    "500": (error(500), ConnectionError, errno.EHOSTUNREACH, "500 Internal Server Error"),
    "503": (error(503, "SlowDown"), ConnectionError, errno.EHOSTUNREACH, "available (SlowDown)"),
    "501": (error(501), OSError, errno.ENOSYS, "501 Not Implemented"),
    "hung up": (None, ConnectionError, errno.EHOSTUNREACH, "not available"),
    "any other": (WITH_MESSAGE, OSError, errno.EIO, "Odd: It is so"),
}


@pytest.mark.parametrize("case", ANSWERS)
def test_an_answer_means_the_same_for_each_kind_of_request(server, s3, case):
    answer, *meaning = ANSWERS[case]
    server.script = lambda *_: answer
    for request in (get, listing, create, upload):
        assert_means(raised(request, s3), *meaning)


@pytest.mark.parametrize(
    ("request_", "answer", "kind", "number"),
    [
        (create, error(412, "PreconditionFailed"), FileExistsError, errno.EEXIST),
        (create, error(304), FileExistsError, errno.EEXIST),
        (update, error(412), FileExistsError, errno.EEXIST),
        (update, error(304), FileExistsError, errno.EEXIST),
        (upload, error(412), FileExistsError, errno.EEXIST),
        (create, error(409, "ConditionalRequestConflict"), ConnectionError, errno.EBUSY),
        (update, error(409, "ConditionalRequestConflict"), ConnectionError, errno.EBUSY),
        (get, CUT_SHORT, ConnectionError, errno.EHOSTUNREACH),
        (listing, CUT_SHORT, ConnectionError, errno.EHOSTUNREACH),
        (copy, error(200, "InternalError"), ConnectionError, errno.EHOSTUNREACH),
    ],
)
def test_an_answer_that_only_some_requests_get(server, s3, request_, answer, kind, number):
    server.script = lambda *_: answer
    assert_means(raised(request_, s3), kind, number, "")


@pytest.mark.parametrize(
    ("answer", "kind", "number"),
    [
        (error(404, "ContainerNotFound"), OSError, errno.ENXIO),
        (error(409, "BlobAlreadyExists"), FileExistsError, errno.EEXIST),
        (error(500, "OperationTimedOut"), TimeoutError, errno.ETIMEDOUT),
    ],
)
def test_azures_own_codes(server, answer, kind, number):
    server.script = lambda *_: answer
    assert_means(raised(create, client("az")), kind, number, "")


def test_a_failure_with_no_status_is_known_by_its_class(server):
    memory = MemoryStore()
    assert_means(raised(get, memory), FileNotFoundError, errno.ENOENT, "No such object")
    create(memory)
    assert_means(raised(create, memory), FileExistsError, errno.EEXIST, "exists")
    assert_means(raised(update, memory), FileExistsError, errno.EEXIST, "exists")
    unconditional = client(conditional_put="disabled")
    assert_means(raised(create, unconditional), OSError, errno.ENOSYS, "conditional put")


@pytest.mark.parametrize("request_", [create, upload])
def test_a_refusal_after_obstores_own_retries_is_worth_a_new_signature(server, request_):
    retrying = client(retries=1)
    answers = [error(503), error(403), error(403)]
    server.script = lambda *_: answers.pop(0)
    late = assert_means(raised(request_, retrying), TimeoutError, errno.ETIMEDOUT, "signature")
    at_once = assert_means(raised(request_, retrying), PermissionError, errno.EACCES, "denied")
    assert failures.may_pass(late) and not failures.may_pass(at_once)


@pytest.mark.parametrize(
    ("request_", "answer", "is_wrong_region", "is_bare_refusal"),
    [
        (get, error(301), True, False),
        (get, error(400, "AuthorizationHeaderMalformed"), True, False),
        (upload, error(400, "IllegalLocationConstraintException"), True, False),
        (head, error(400, "AuthorizationHeaderMalformed"), False, True),  # HEAD gets no body.
        (get, error(400, "InvalidArgument"), False, False),
        (head, error(403), False, False),
    ],
)
def test_the_signs_of_another_region(
    server, s3, request_, answer, is_wrong_region, is_bare_refusal
):
    server.script = lambda *_: answer
    failure = raised(request_, s3)
    assert failures.is_wrong_region(failure) == is_wrong_region
    assert failures.is_bare_refusal(failure) == is_bare_refusal


@pytest.mark.parametrize(
    ("scheme", "cause", "kind", "number"),
    [
        ("gs", google.auth.exceptions.TransportError(), ConnectionError, errno.EHOSTUNREACH),
        ("gs", google.auth.exceptions.RefreshError(), PermissionError, errno.EACCES),
        (
            "s3",
            botocore.exceptions.EndpointConnectionError(endpoint_url="sso"),
            ConnectionError,
            errno.EHOSTUNREACH,
        ),
        ("s3", botocore.exceptions.UnauthorizedSSOTokenError(), PermissionError, errno.EACCES),
    ],
)
def test_a_token_service_that_is_away_is_told_from_one_that_refuses(
    server, scheme, cause, kind, number
):
    def provider():
        raise cause

    store = client(scheme, credential_provider=provider)
    for request in (get, upload):
        assert_means(raised(request, store), kind, number, type(cause).__name__)


@pytest.fixture
def port():
    """A socket on loopback that refuses connections until it is told to listen."""
    with socket.socket() as bound:
        bound.bind((servers.HOST, 0))
        bound.settimeout(30)
        yield bound


def endpoint(port, scheme="http"):
    return f"{scheme}://{servers.HOST}:{port.getsockname()[1]}"


def test_a_closed_port_is_worth_another_attempt(server, port):
    failure = raised(get, client(endpoint=endpoint(port)))
    assert failures.may_pass(assert_means(failure, ConnectionError, errno.EHOSTUNREACH, ADVICE))


def test_a_server_that_never_answers_is_a_timeout(server, port):
    port.listen()
    store = client(endpoint=endpoint(port), client_options={"timeout": "50ms", "allow_http": True})
    assert_means(raised(get, store), TimeoutError, errno.ETIMEDOUT, "No answer in time")
    # Only the lines that an upload leaves out tell a timeout from a connection that broke.
    assert_means(raised(upload, store), ConnectionError, errno.EHOSTUNREACH, "not available")


def test_plain_http_that_is_not_allowed_is_not_tried_again(server):
    store = client(client_options={"allow_http": False})
    for request in (get, upload):
        translated = assert_means(raised(request, store), OSError, errno.EPROTO, "AWS_ALLOW_HTTP")
        assert not failures.may_pass(translated)


def tls_record(content_type, body):
    return bytes([content_type, 3, 1]) + len(body).to_bytes(2) + body


# The version, 32 random bytes, no session, the cipher AES128-SHA, and no compression (RFC 2246).
TLS_1_0_HELLO = b"\x03\x01" + bytes(32) + b"\x00" + b"\x00\x2f" + b"\x00"
HANDSHAKES = {
    "InvalidMessage": b"HTTP/1.1 400 Bad Request\r\n\r\n",
    "AlertReceived": tls_record(21, bytes([2, ssl.ALERT_DESCRIPTION_HANDSHAKE_FAILURE])),
    "PeerIncompatible": tls_record(22, b"\x02" + len(TLS_1_0_HELLO).to_bytes(3) + TLS_1_0_HELLO),
}


@pytest.mark.parametrize("reason", HANDSHAKES)
def test_a_server_without_modern_tls_is_not_tried_again(server, port, reason):
    def answer_the_hello():
        with port.accept()[0] as connection, contextlib.suppress(ConnectionError):
            connection.recv(1 << 16)
            connection.sendall(HANDSHAKES[reason])
            while connection.recv(1 << 16):  # To close first might reset the connection.
                pass

    port.listen()
    threading.Thread(target=answer_the_hello, daemon=True).start()
    failure = raised(get, client(endpoint=endpoint(port, "https")))
    words = f"{reason}. Check that the endpoint speaks https://"
    assert not failures.may_pass(assert_means(failure, ConnectionError, errno.EPROTO, words))


def test_an_unknown_certificate_is_named(private):  # noqa: F811
    failure = raised(get, client(endpoint=private.url))
    assert_means(failure, ConnectionError, errno.EPROTO, "not trusted (UnknownIssuer)")


def test_a_setting_that_obstore_refuses_is_told_in_one_line(server, monkeypatch):
    monkeypatch.setenv("AWS_TIMEOUT", "soon")
    with pytest.raises(jaxckpt.UnsupportedError, match=r'"soon" as Duration\. Check the URL'):
        jaxckpt.restore(URL)
