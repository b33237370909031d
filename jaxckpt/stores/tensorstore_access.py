"""A bucket through TensorStore: the settings that obstore has, and what its failures mean.

TensorStore reads few of obstore's variables, and has no place for some of them. Without one, it
would go to another server, under another identity, or unencrypted. So then the call is refused.
"""

import atexit
import contextlib
import errno
import functools
import json
import os
import re
import ssl
import tempfile
import threading
from collections.abc import Container
from pathlib import Path
from typing import Any, NoReturn

from jaxckpt.errors import UnsupportedError
from jaxckpt.stores import failures
from jaxckpt.stores.base import Store
from jaxckpt.stores.settings import Settings

_GOOGLE = "https://storage.googleapis.com"
_GOOGLE_ACCOUNT_FILES = "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH", "SERVICE_ACCOUNT"
_IN_A_PROFILE = "shared-credentials-file", "config-file", "custom-process", "assume-role"
_IN_THE_DEFAULT_CHAIN = "", "iam-role", "container-role", "assume-role-with-web-identity"
"""These are botocore's names for the places where it has found credentials."""
_EXPORT_KEYS = "Set the keys that `aws configure export-credentials --format env` prints"
_CA_VARIABLE = "TENSORSTORE_CA_BUNDLE"
_ENVIRONMENT_LOCK = threading.Lock()

_PASSING = "UNAVAILABLE", "ABORTED", "UNKNOWN", "INTERNAL", "RESOURCE_EXHAUSTED"
_FROM_SERVER = re.compile(
    r"\[(?:http_response_code|http_response_body|x-amz-\w+|curl_code)\b|\[HTTP code \d+\]"
)


def spec_for(settings: Settings, path: str, *, read_only: bool) -> dict[str, Any] | None:
    """Return a prefix of a bucket as TensorStore's key-value store, or None without a driver.

    Raises:
        UnsupportedError: TensorStore cannot follow one of the settings.
    """
    if settings.scheme not in ("s3", "gs"):
        return None
    _check_connection(settings)
    if settings.scheme == "s3":
        spec = _s3(settings, read_only) | {"path": path}
    else:
        spec = _gcs(settings, path, read_only)
    if settings.ca_bundle and not settings.endpoint.startswith("http:"):
        _trust(settings.certificates())
    return spec


def _refuse(settings: Settings, setting: str, cure: str = "") -> NoReturn:
    otherwise = "work on a local folder, and copy that to or from the bucket with the vendor's tool"
    advice = f"{cure}. Or {otherwise}" if cure else f"Use another format, or {otherwise}"
    raise UnsupportedError(
        f"The arrays of Orbax, T5X and Zarr in {settings.url} go through TensorStore, which cannot "
        f"follow {setting}. {advice}."
    )


def _check_connection(settings: Settings) -> None:
    prefix = settings.prefix
    if settings.is_on(f"{prefix}PROXY_URL"):
        _refuse(settings, f"{prefix}PROXY_URL", "Set https_proxy or http_proxy in its place")
    if settings.endpoint.startswith("http:"):
        return
    if settings.is_on(f"{prefix}ALLOW_INVALID_CERTIFICATES"):
        cure = f"Unset it, and name the server's certificate authority in {prefix}CA_BUNDLE"
        _refuse(settings, f"{prefix}ALLOW_INVALID_CERTIFICATES", cure)
    if settings.is_on(f"{prefix}DISABLE_SYSTEM_CERTIFICATES") and _CA_VARIABLE not in os.environ:
        cure = f"Start the program with the only authorities to trust in {_CA_VARIABLE}"
        _refuse(settings, f"{prefix}DISABLE_SYSTEM_CERTIFICATES", cure)


def _s3(settings: Settings, read_only: bool) -> dict[str, Any]:
    encryption = settings.first_of("AWS_SERVER_SIDE_ENCRYPTION")
    if encryption.lower() == "sse-c":
        _refuse(settings, "AWS_SERVER_SIDE_ENCRYPTION with AWS_SSE_CUSTOMER_KEY_BASE64")
    if encryption and not read_only:  # S3 decrypts the other kinds without being asked.
        cure = "Make that encryption the bucket's default, and unset the variable"
        _refuse(settings, "AWS_SERVER_SIDE_ENCRYPTION", cure)
    # TensorStore's `requester_pays` sends x-amz-requester-payer, and S3's is x-amz-request-payer.
    if settings.is_on("AWS_REQUEST_PAYER"):
        _refuse(settings, "AWS_REQUEST_PAYER", "If the bucket is your own, unset the variable")
    if settings.is_on("AWS_S3_EXPRESS"):
        _refuse(settings, "AWS_S3_EXPRESS")
    spec: dict[str, Any] = {
        "driver": "s3",
        "bucket": "" if settings.has_bucket_in_endpoint else settings.bucket,
        "aws_region": settings.region,
        "aws_credentials": _s3_credentials(settings),
    }
    if settings.endpoint:
        spec["endpoint"] = settings.endpoint
    return spec


def _s3_credentials(settings: Settings) -> dict[str, Any]:
    """Choose the identity that obstore has chosen, in its order."""
    if settings.is_on("AWS_SKIP_SIGNATURE"):
        return {"type": "anonymous"}
    if settings.first_of("AWS_ACCESS_KEY_ID"):
        if settings.first_of("AWS_TOKEN") and not settings.first_of("AWS_SESSION_TOKEN"):
            _refuse(settings, "AWS_TOKEN", "Set AWS_SESSION_TOKEN in its place")
        return {"type": "environment"}
    method = settings.vendor.method
    if method in _IN_A_PROFILE:
        profile = settings.first_of("AWS_DEFAULT_PROFILE", "AWS_PROFILE") or "default"
        return {"type": "profile", "profile": profile}
    if method not in _IN_THE_DEFAULT_CHAIN:
        _refuse(settings, f"the credentials of an AWS profile of the kind {method!r}", _EXPORT_KEYS)
    if settings.first_of("AWS_WEB_IDENTITY_TOKEN_FILE"):
        if settings.first_of("AWS_ENDPOINT_URL_STS"):
            _refuse(settings, "AWS_ENDPOINT_URL_STS", _EXPORT_KEYS)
        return {"type": "default"}
    if any(name.startswith("AWS_CONTAINER_CREDENTIALS_") for name in settings.variables):
        return {"type": "ecs"}
    if settings.first_of("AWS_METADATA_ENDPOINT") and not method:
        _refuse(settings, "AWS_METADATA_ENDPOINT", _EXPORT_KEYS)
    return {"type": "default"}


def _gcs(settings: Settings, path: str, read_only: bool) -> dict[str, Any]:
    account = _service_account(settings)
    given = settings.first_of("GOOGLE_BASE_URL")
    server = str(given or account.get("gcs_base_url") or _GOOGLE).rstrip("/")
    is_anonymous = settings.is_on("GOOGLE_SKIP_SIGNATURE") or account.get("disable_oauth")
    if is_anonymous and read_only:
        # The driver for GCS would sign with whatever credentials it finds.
        return {"driver": "http", "base_url": server, "path": f"/{settings.bucket}/{path}"}
    if server != os.environ.get("TENSORSTORE_GCS_HTTP_URL", _GOOGLE).rstrip("/"):
        if server == _GOOGLE:
            setting = "the default server while TENSORSTORE_GCS_HTTP_URL is set"
            _refuse(settings, setting, "Unset it, or give GOOGLE_BASE_URL the same value")
        setting = "GOOGLE_BASE_URL" if given else "the gcs_base_url of the service account"
        _refuse(settings, setting, "Give TENSORSTORE_GCS_HTTP_URL the same value")
    _check_google_identity(settings)
    return {"driver": "gcs", "bucket": settings.bucket, "path": path}


def _service_account(settings: Settings) -> dict[str, Any]:
    """Return the account that obstore was given. It has already refused a malformed one."""
    file = settings.first_of(*_GOOGLE_ACCOUNT_FILES)
    if file:
        return json.loads(Path(file).read_bytes())
    return json.loads(settings.first_of("GOOGLE_SERVICE_ACCOUNT_KEY") or "{}")


def _check_google_identity(settings: Settings) -> None:
    """Refuse an identity that TensorStore cannot use.

    It knows only the application's default credentials, and the machine's own identity.
    """
    cure = "Unset it, and name a service account's key file in GOOGLE_APPLICATION_CREDENTIALS"
    for name in ("GOOGLE_SKIP_SIGNATURE", "GOOGLE_BEARER_TOKEN", "GOOGLE_SERVICE_ACCOUNT_KEY"):
        if settings.is_on(name):
            _refuse(settings, name, cure)
    known = settings.first_of("GOOGLE_APPLICATION_CREDENTIALS")
    for name in _GOOGLE_ACCOUNT_FILES:
        if settings.first_of(name) not in ("", known):
            _refuse(settings, name, "Give GOOGLE_APPLICATION_CREDENTIALS the same value")
    if settings.vendor.method:
        setting = f"GOOGLE_APPLICATION_CREDENTIALS of the type {settings.vendor.method!r}"
        _refuse(settings, setting, "Name a service account's key file there")


@functools.cache
def _trust(certificates: bytes) -> None:
    """Have TensorStore trust some authorities beside the system's, unless it has been told others.

    It takes them only from the environment, and only once in a process, as it opens its first
    remote store. If that is past, a request fails, and `failure` says what to set.
    """
    import requests.certs
    import tensorstore

    system = Path(ssl.get_default_verify_paths().cafile or requests.certs.where()).read_bytes()
    if certificates in system:
        return
    with _ENVIRONMENT_LOCK:
        if _CA_VARIABLE in os.environ:
            return
        descriptor, bundle = tempfile.mkstemp(prefix="jaxckpt-", suffix=".pem")
        with open(descriptor, "wb") as joined:
            joined.write(system + b"\n" + certificates)
        atexit.register(_remove, bundle, os.getpid())
        os.environ[_CA_VARIABLE] = bundle
        try:  # Opening a store makes no request.
            tensorstore.KvStore.open({"driver": "http", "base_url": "https://localhost"}).result()
        finally:
            del os.environ[_CA_VARIABLE]


def _remove(file: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked process may end while its parent still needs the file.
        with contextlib.suppress(OSError):
            os.unlink(file)


def failure(error: ValueError, location: object) -> OSError | None:
    """Return the `OSError` for a `ValueError` of TensorStore's about the disk, network or rights.

    None means that the fault is in what is stored. TensorStore's text may quote a signed request,
    so none of it is passed on.
    """
    text = str(error)
    where = str(location)
    status = text.partition(":")[0]
    if status == "NOT_FOUND":
        return None
    code = re.search(r"\[os_error_code='(\d+)'\]", text)
    if code:
        return OSError(int(code[1]), os.strerror(int(code[1])), where)
    if "://" not in where:
        return None
    if re.search(r"\[curl_code='(51|58|60|77|83)'\]", text):
        cure = f"Start the program with the file of its authority in {_CA_VARIABLE}"
        return failures.tls_failure("TensorStore does not trust the certificate", cure, where)
    reason = f"The object store fails ({status}). Check the endpoint and the credentials"
    if status in ("PERMISSION_DENIED", "UNAUTHENTICATED") or failures.BAD_TOKEN.search(text):
        return PermissionError(errno.EACCES, reason, where)
    if status in ("DEADLINE_EXCEEDED", "CANCELLED"):
        return TimeoutError(errno.ETIMEDOUT, reason, where)
    if status in _PASSING:
        return ConnectionError(errno.ECONNRESET, reason, where)
    # A range past the end is the server's word that a file is cut short.
    if status != "OUT_OF_RANGE" and _FROM_SERVER.search(text):
        return OSError(errno.EIO, reason, where)
    return None


def check_delivery(error: ValueError, folder: Store, files: Container[str]) -> None:
    """Raise what keeps a bucket from delivering, before a fault is blamed on the listed `files`.

    A proxy whose server is down answers 404, and TensorStore takes that for a file that is lost.
    """
    if folder.path is not None or not folder.list():
        return
    prefix = folder.tensorstore_spec(read_only=True)["path"]
    named = (path.removeprefix(prefix) for path in re.findall('"([^"]+)"', str(error)))
    if str(error).startswith("NOT_FOUND") and any(path in files for path in named):
        reason = "The server lists an object, but does not deliver it"
        raise ConnectionError(errno.EAGAIN, reason, folder.location) from None
