"""The credentials that obstore cannot read itself, through the vendors' own libraries."""

import contextlib
import json
import os
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from jaxckpt.errors import UnsupportedError
from jaxckpt.text import scrubbed

_READ_BY_OBSTORE = {
    "s3": ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_SKIP_SIGNATURE"),
    "gs": ("GOOGLE_SERVICE_ACCOUNT", "SERVICE_ACCOUNT", "GOOGLE_SKIP_SIGNATURE"),
}
_AWS_FILES = {
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CONFIG_FILE": "~/.aws/config",
}
_GCLOUD_FILE = "~/.config/gcloud/application_default_credentials.json"
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_INSTALL_BOTO = "AWS profiles and SSO need boto3: pip install boto3"


class FromVendor(NamedTuple):
    """What a vendor's library has read from its files. The environment outranks each setting."""

    provider: Any = None
    """What obstore asks for credentials."""
    method: str = ""
    """The library's name for the kind of those credentials."""
    region: str = ""
    endpoint: str = ""
    ca_bundle: str = ""


def from_vendor(url: str) -> FromVendor:
    """Return the settings of a bucket that obstore cannot read itself, if there are any."""
    try:
        scheme = url[:2]
        if _is_left_to_vendor(scheme):
            return _from_boto(url) if scheme == "s3" else _from_google(url)
    except UnsupportedError:
        raise
    except Exception as error:  # Each library has its own errors, with no common class.
        raise UnsupportedError(
            f"The credentials for {url} cannot be loaded: {scrubbed(error)}. Correct them, or "
            "log in again."
        ) from None
    return FromVendor()


def hint(url: str) -> str:
    """Return what to add when a bucket cannot be reached, and credentials may lie unread."""
    is_unread = url.startswith("s3") and _is_left_to_vendor("s3") and _has_aws_files()
    return f" {_INSTALL_BOTO}" if is_unread and not find_spec("boto3") else ""


def _is_left_to_vendor(scheme: str) -> bool:
    given = (name for name, value in os.environ.items() if value.lower() not in ("", "false", "0"))
    own = _READ_BY_OBSTORE.get(scheme)
    return own is not None and not any(name.startswith(own) for name in given)


def _has_aws_files() -> bool:
    paths = (os.getenv(variable, default) for variable, default in _AWS_FILES.items())
    return any(os.path.exists(os.path.expanduser(path)) for path in paths)


def _from_boto(url: str) -> FromVendor:
    profile = os.getenv("AWS_PROFILE")
    if not find_spec("boto3"):
        if profile:
            raise UnsupportedError(f"{url} is to use the profile {profile!r}. {_INSTALL_BOTO}")
        return FromVendor()  # The machine's own identity may serve.
    if not (profile or _has_aws_files()):
        return FromVendor()
    import botocore.session
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = botocore.session.Session()
    config = session.get_scoped_config()
    services = session.full_config.get("services", {}).get(config.get("services"), {})
    found = FromVendor(
        region=config.get("region", ""),
        endpoint=services.get("s3", {}).get("endpoint_url") or config.get("endpoint_url", ""),
        ca_bundle=config.get("ca_bundle", ""),
    )
    keys = session.get_credentials()
    if keys is None:
        return found
    # botocore renews a token only in its last 15 minutes.
    provider = Boto3CredentialProvider(session, ttl=timedelta(minutes=10))
    return found._replace(provider=provider, method=keys.method)


def _from_google(url: str) -> FromVendor:
    file = Path(os.getenv("GOOGLE_APPLICATION_CREDENTIALS", _GCLOUD_FILE)).expanduser()
    kind = None
    with contextlib.suppress(OSError, ValueError, AttributeError):  # Then obstore names the fault.
        kind = json.loads(file.read_bytes()).get("type")
    if kind in (None, "service_account", "authorized_user"):
        return FromVendor()
    try:
        import google.auth.credentials
        from obstore.auth.google import GoogleCredentialProvider
    except ImportError:
        raise UnsupportedError(
            f"{url} has credentials of the type {kind!r}, which need google-auth: pip install "
            "google-auth"
        ) from None
    found = google.auth.credentials.with_scopes_if_required(
        google.auth.default()[0], [_GOOGLE_SCOPE]
    )
    return FromVendor(GoogleCredentialProvider(found), str(kind))
