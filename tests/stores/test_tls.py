"""A server whose certificate comes from a private authority."""

import datetime
import ipaddress
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import jaxckpt
from tests import processes
from tests.stores.scripted import error
from tests.stores.whole_bucket import WholeBucket

PEM = serialization.Encoding.PEM


def certificate(name, key, issuer_key, *extensions):
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string("CN=authority"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - day,
        not_valid_after=now + day,
    )
    # Python 3.13 refuses a certificate without these two.
    own = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
    issuers = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key())
    for extension in (own, issuers, *extensions):
        builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
    return builder.sign(issuer_key, hashes.SHA256()).public_bytes(PEM)


@pytest.fixture
def private(tmp_path, monkeypatch):
    """The server of `s3://bucket`. Its attribute `authority` names the file to trust."""
    top, own = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    signs_certificates = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
    authority = certificate(
        "authority", top, top, x509.BasicConstraints(True, None), signs_certificates
    )
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    key = own.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "authority.pem").write_bytes(authority)
    (tmp_path / "server.pem").write_bytes(key + certificate("server", own, top, address))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem")
    with WholeBucket(context) as server:
        server.authority = str(tmp_path / "authority.pem")
        server.use(monkeypatch, JAXCKPT_RETRY_SECONDS="1")
        yield server


def test_a_bucket_names_the_certificate_and_then_trusts_the_bundle(private, monkeypatch):
    with pytest.raises(ConnectionError, match=r"TLS.*certificate.*AWS_CA_BUNDLE"):
        jaxckpt.save([1], "s3://bucket/a")
    monkeypatch.setenv("AWS_CA_BUNDLE", private.authority)
    moved = *error(301)[:2], {"x-amz-bucket-region": "eu-west-1"}
    private.script = lambda r: "/eu-west-1/" not in r.headers.get("Authorization", "") and moved
    jaxckpt.save([1], "s3://bucket/a")
    assert jaxckpt.restore("s3://bucket/a") == [1]


def test_the_web_names_the_certificate_and_its_own_variable(private, monkeypatch, tmp_path):
    jaxckpt.save({"n": 1}, tmp_path / "m.msgpack")
    private.hold(tmp_path / "m.msgpack", "m")
    with pytest.raises(ConnectionError, match=r"TLS.*certificate.*REQUESTS_CA_BUNDLE"):
        jaxckpt.restore(f"{private.url}/bucket/m")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", private.authority)
    assert jaxckpt.restore(f"{private.url}/bucket/m") == {"n": 1}


@pytest.mark.parametrize("name", ["absent.pem", "empty.pem"])
def test_a_bundle_that_is_none_is_named(private, monkeypatch, tmp_path, name):
    (tmp_path / "empty.pem").touch()
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / name))
    with pytest.raises(jaxckpt.UnsupportedError, match=f"{name}.*AWS_CA_BUNDLE"):
        jaxckpt.restore("s3://bucket/a")


THROUGH_TENSORSTORE = """
import os, sys, numpy as np, tensorstore, jaxckpt
if sys.argv[1] != "first":  # From here on, TensorStore's authorities are fixed.
    tensorstore.KvStore.open(os.environ["AWS_ENDPOINT_URL"]).result()
before = os.getenv("TENSORSTORE_CA_BUNDLE")
try:
    jaxckpt.save({"w": np.arange(3)}, url := f"s3://bucket/{sys.argv[1]}", format="orbax")
    print(jaxckpt.restore(url)["w"], before == os.getenv("TENSORSTORE_CA_BUNDLE"))
except ConnectionError as error:
    print(error)
"""


@pytest.mark.system
def test_tensorstore_trusts_the_bundle_or_says_how_it_would(private):
    variables = private.variables() | {"AWS_CA_BUNDLE": private.authority}
    assert processes.run(THROUGH_TENSORSTORE, "first", env=variables) == "[0 1 2] True\n"
    late = processes.run(THROUGH_TENSORSTORE, "late", env=variables)
    assert "certificate" in late and "TENSORSTORE_CA_BUNDLE" in late
    variables["TENSORSTORE_CA_BUNDLE"] = private.authority
    assert processes.run(THROUGH_TENSORSTORE, "told", env=variables) == "[0 1 2] True\n"
