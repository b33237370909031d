"""A bucket's settings, read from the environment once, for every client that will use it.

obstore gets its arguments here. `tensorstore_access.py` makes TensorStore's from the same value.
"""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxckpt.errors import UnsupportedError
from jaxckpt.stores import credentials

_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
_S3_ENDPOINTS = "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"
_ENDPOINTS = {
    "s3": _S3_ENDPOINTS,
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_CLIENT_OPTION = re.compile(
    "allow_(http|invalid_certificates)|(connect_|read_|pool_idle_)?timeout|pool_max_idle_per_host"
    "|http[12]_only|http2_keep_alive_(interval|timeout|while_idle)|http2_max_frame_size"
    "|default_content_type|disable_system_certificates"
    "|proxy_(url|ca_certificate|excludes)|randomize_addresses|user_agent"
)
_OFF = "", "0", "false", "off", "no", "n"


def environment_for(scheme: str) -> frozenset[tuple[str, str]]:
    """Return the variables on which the buckets of one vendor depend."""
    prefixes = (_PREFIXES[scheme], "SERVICE_ACCOUNT", "IDENTITY_")
    return frozenset(item for item in os.environ.items() if item[0].startswith(prefixes))


@dataclasses.dataclass(frozen=True)
class Settings:
    """Where a bucket is, and how it is spoken to.

    Attributes:
        url: The scheme and the bucket's name.
        vendor: What the vendor's own library has read from its files.
        found_region: The region to which S3 has sent us, if it has.
    """

    url: str
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    vendor: credentials.FromVendor = dataclasses.field(default_factory=credentials.FromVendor)
    found_region: str = ""

    @property
    def scheme(self) -> str:
        """Such as `s3`."""
        return self.url.partition("://")[0]

    @property
    def bucket(self) -> str:
        """The bucket's name."""
        return self.url.partition("://")[2]

    @property
    def prefix(self) -> str:
        """What the names of this vendor's variables start with."""
        return _PREFIXES[self.scheme]

    def first_of(self, *names: str) -> str:
        """Return the value of the first of some variables that has one."""
        return next((self.variables[name] for name in names if self.variables.get(name)), "")

    def is_on(self, name: str) -> bool:
        """Tell whether a variable is set, and not to one of obstore's words for false."""
        return self.variables.get(name, "").lower() not in _OFF

    @property
    def region(self) -> str:
        """The region for which S3's requests are signed."""
        given = self.first_of("AWS_REGION", "AWS_DEFAULT_REGION")
        return self.found_region or given or self.vendor.region or "us-east-1"

    @property
    def endpoint(self) -> str:
        """The server that stands in for Amazon's, if one does."""
        return (self.first_of(*_S3_ENDPOINTS) or self.vendor.endpoint).rstrip("/")

    @property
    def has_bucket_in_endpoint(self) -> bool:
        """Whether `endpoint` is the address of this one bucket, and not that of a whole server."""
        return bool(self.endpoint) and self.is_on("AWS_VIRTUAL_HOSTED_STYLE_REQUEST")

    @property
    def address(self) -> str:
        """The HTTP URL of an S3 bucket."""
        if self.has_bucket_in_endpoint:
            return self.endpoint
        server = self.endpoint or f"https://s3.{self.region}.amazonaws.com"
        return f"{server}/{self.bucket}"

    @property
    def ca_bundle(self) -> str:
        """The file of further certificate authorities to trust, if there is one."""
        given = self.first_of(f"{self.prefix}CA_BUNDLE") or self.vendor.ca_bundle
        return os.path.expanduser(given)

    def certificates(self) -> bytes:
        """Return the content of `ca_bundle`."""
        try:
            found = Path(self.ca_bundle).read_bytes()
            reason = "holds no certificate in PEM format"
        except OSError as error:
            found = b""
            reason = f"cannot be read ({error.strerror})"
        if b"-----BEGIN CERTIFICATE-----" not in found:
            raise UnsupportedError(
                f"{self.url} is to trust {self.ca_bundle}, which {reason}. Correct "
                f"{self.prefix}CA_BUNDLE."
            )
        return found

    def _check_endpoint(self) -> None:
        """Refuse a server's address that is no URL. obstore would panic at its first request."""
        given = [(name, self.variables.get(name)) for name in _ENDPOINTS[self.scheme]]
        given.append(("The endpoint_url of the AWS profile", self.vendor.endpoint))
        setting, address = next(((name, value) for name, value in given if value), ("", ""))
        if address and not address.lower().startswith(("http://", "https://")):
            raise UnsupportedError(
                f"{setting} names a server without its scheme, so {self.url} cannot be reached. "
                "Put https:// or http:// in front of it."
            )

    def for_obstore(self) -> dict[str, Any]:
        """Return the arguments of `obstore.store.from_url`. It reads other variables itself."""
        self._check_endpoint()
        # The usual 30 s are too few for several parts on a slow line.
        options: dict[str, Any] = {"timeout": "120s"}
        # Once obstore is given one client option it reads none from the environment.
        for name, value in self.variables.items():
            option = name.removeprefix(self.prefix).lower()
            if _CLIENT_OPTION.fullmatch(option):
                options[option] = value
        if self.ca_bundle and not self.endpoint.startswith("http:"):
            options["root_certificate"] = self.certificates()
        arguments: dict[str, Any] = {"client_options": options}
        if self.vendor.provider is not None:
            arguments["credential_provider"] = self.vendor.provider
        if self.scheme == "s3":
            arguments["region"] = self.region
            if self.endpoint:
                arguments["endpoint"] = self.endpoint
        return arguments

    def for_requests(self) -> dict[str, Any]:
        """Return the arguments with which the library `requests` takes the same way to S3."""
        arguments: dict[str, Any] = {}
        if self.is_on("AWS_ALLOW_INVALID_CERTIFICATES"):
            arguments["verify"] = False
        elif self.ca_bundle:
            arguments["verify"] = self.ca_bundle
        proxy = self.first_of("AWS_PROXY_URL")
        if proxy:
            arguments["proxies"] = {"http": proxy, "https": proxy}
        return arguments
