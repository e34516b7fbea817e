import base64
import json
import ssl
import subprocess
import uuid
import zlib
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import s3
from threadloader.datasets.storage import Storage

pytest.importorskip("s3fs")

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import ReadOnlyCredentials

from threadloader.datasets.s3 import Template

OBJECTS = {name: uuid.uuid4().bytes * 999 for name in ("first", "a b+é%20#~[1]*", "x/y", "last")}


@settings(max_examples=30)
@given(st.text("aZ/ +%é~#?", min_size=1), st.sampled_from([None, "a-token"]), st.booleans())
def test_the_signature_is_botocores(key, token, pays):
    credentials = ReadOnlyCredentials(s3.KEY, s3.SECRET, token)
    headers = {"host": "127.0.0.1:9"} | ({"x-amz-request-payer": "requester"} if pays else {})
    template = Template("http://127.0.0.1:9", "/data/", headers, credentials, "eu-west-1", "s3")
    path = template.request(key).split()[1].decode()
    expected = AWSRequest("GET", template.origin + path, headers)
    S3SigV4Auth(credentials, "s3", "eu-west-1").add_auth(expected)
    ours = template.signed(path, expected.headers["x-amz-date"])
    assert ours == {name.lower(): value for name, value in expected.headers.items()}


@pytest.fixture(scope="module")
def bucket(s3_endpoint):
    s3.client(s3_endpoint).pipe({f"data/direct/{name}": body for name, body in OBJECTS.items()})
    return s3_endpoint


def assert_downloads(endpoint, **options):
    storage = Storage("s3://data/direct", s3.options(endpoint, **options))
    assert {name: storage.fetch(storage.prefix + name) for name in OBJECTS} == OBJECTS


def with_checksum(answer):
    """As AWS answers."""
    crc = base64.b64encode(zlib.crc32(answer.partition(b"\r\n\r\n")[2]).to_bytes(4))
    return answer.replace(b"\r\n", b"\r\nx-amz-checksum-crc32: " + crc + b"\r\n", 1)


def test_s3fs_makes_only_the_first_request(bucket):
    with closing(s3.Relay(bucket)) as relay:
        relay.edit = with_checksum
        assert_downloads(relay.endpoint)
    assert (relay.by_s3fs, len(relay.requests)) == (1, 4)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda answer: answer.replace(b"200 OK", b"503 No", 1),
        lambda answer: answer.replace(b"Content-Length", b"Content-Weight", 1),
        lambda answer: answer[:-1],
        lambda answer: answer[:30],
        lambda answer: with_checksum(answer)[:-1] + bytes([answer[-1] ^ 1]),
    ],
    ids=["status", "no length", "cut body", "cut head", "checksum"],
)
def test_a_spoilt_answer_is_left_to_s3fs(bucket, spoil, monkeypatch):
    monkeypatch.setattr("threadloader.datasets.s3._PAUSE_SECONDS", 0)
    with closing(s3.Relay(bucket)) as relay:
        relay.edit = lambda answer: spoil(answer) if len(relay.requests) == 2 else answer
        assert_downloads(relay.endpoint)
    assert (relay.by_s3fs, len(relay.requests)) == (2, 5)


def test_a_server_in_trouble_is_left_to_s3fs_for_a_while(bucket, monkeypatch):
    monkeypatch.setattr("threadloader.datasets.s3._PAUSE_SECONDS", 600)
    with closing(s3.Relay(bucket)) as relay:
        relay.edit = lambda answer: answer[: -1 if len(relay.requests) == 2 else None]
        assert_downloads(relay.endpoint)
    assert (relay.by_s3fs, len(relay.requests)) == (4, 5)


def test_a_missing_object_is_no_trouble(bucket):
    with closing(s3.Relay(bucket)) as relay:
        assert_downloads(relay.endpoint)
        with pytest.raises(FileNotFoundError):
            Storage("s3://data/direct", s3.options(relay.endpoint)).fetch("s3://data/direct/none")
        assert_downloads(relay.endpoint)
    assert relay.by_s3fs == 2


@pytest.mark.parametrize("seconds", [0, 600], ids=["in time", "too late"])
def test_credentials_are_renewed(bucket, tmp_path, monkeypatch, seconds):
    def issue(key):
        soon = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
        login = {"AccessKeyId": key, "SecretAccessKey": s3.SECRET, "Expiration": soon}
        (tmp_path / "login").write_text(json.dumps({"Version": 1, **login}))

    (tmp_path / "config").write_text(f"[profile p]\ncredential_process = cat {tmp_path}/login")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setattr("threadloader.datasets.s3._PATTERN_SECONDS", seconds)
    with closing(s3.Relay(bucket)) as relay:
        for key in (s3.KEY, s3.SECOND_KEY):
            issue(key)
            assert_downloads(relay.endpoint, key=None, secret=None, profile="p")
            relay.edit = lambda answer: answer.replace(b"200", b"400", relay.keys[-1] == s3.KEY)
    assert relay.keys[4:] == [s3.KEY] * bool(seconds) + [s3.SECOND_KEY] * 4


@pytest.mark.parametrize("in_environment", [False, True])
def test_a_proxy_is_not_bypassed(bucket, monkeypatch, in_environment):
    with closing(s3.Relay(bucket)) as server, closing(s3.Relay(bucket)) as proxy:
        config = {} if in_environment else {"proxies": {"http": proxy.endpoint}}
        if in_environment:
            monkeypatch.setenv("http_proxy", proxy.endpoint)
            monkeypatch.delenv("no_proxy"), monkeypatch.delenv("NO_PROXY")
        assert_downloads(server.endpoint, config_kwargs=config)
    assert proxy.by_s3fs == len(proxy.requests) == 4 and not server.requests


@pytest.mark.parametrize(
    "config", [{"retries": {"mode": "adaptive"}}, {"connector_args": {"force_close": False}}]
)
def test_other_ways_to_connect_or_retry_are_left_to_s3fs(bucket, config):
    with closing(s3.Relay(bucket)) as relay:
        assert_downloads(relay.endpoint, config_kwargs=config)
    assert relay.by_s3fs == len(relay.requests) == 4


def test_tls_has_the_certificates_of_s3fs(bucket, tmp_path):
    def identity(name):
        file, subject = tmp_path / name, ["-subj", "/CN=test"]
        command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", *subject]
        command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", file, "-out", file]
        subprocess.run(command, check=True, capture_output=True)
        return str(file)

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(trusted := identity("trusted.pem"))
    tls.load_verify_locations(trusted)
    tls.verify_mode = ssl.CERT_REQUIRED
    config = s3.NO_RETRIES["config_kwargs"] | {"client_cert": trusted}
    options = {"client_kwargs": {"verify": trusted}, "config_kwargs": config}
    with closing(s3.Relay(bucket, tls=tls)) as relay:
        relay.edit = lambda answer: answer.replace(b"\r\n", b"\r\nConnection: close\r\n", 1)
        assert_downloads(relay.endpoint, **options)
        assert relay.by_s3fs == 1
        tls.load_cert_chain(identity("stranger.pem"))
        with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
            assert_downloads(relay.endpoint, **options)
    assert len(relay.requests) == 4
