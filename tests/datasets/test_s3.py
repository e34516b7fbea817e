import json
import re
import ssl
import subprocess
import uuid
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from tests import s3
from tests.loaders import Samples, forked_loader, needs_posix, run_script
from threadloader.datasets.storage import Storage

pytest.importorskip("obstore")

OBJECTS = {name: uuid.uuid4().bytes * 999 for name in ("first", "a b+é%20#~[1]*", "x/y", "last")}


@pytest.fixture(scope="module")
def bucket(s3_endpoint):
    s3.client(s3_endpoint).pipe({f"data/direct/{name}": body for name, body in OBJECTS.items()})
    return s3_endpoint


def assert_downloads(endpoint, **options):
    storage = Storage("s3://data/direct", s3.options(endpoint, **options))
    assert {name: storage.fetch(storage.prefix + name) for name in OBJECTS} == OBJECTS


def test_s3fs_makes_only_the_first_request(bucket):
    with closing(s3.Relay(bucket)) as relay:
        assert_downloads(relay.endpoint)
    assert (relay.by_s3fs, len(relay.requests)) == (1, 4)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda answer: answer.replace(b"200 OK", b"503 No", 1),
        lambda answer: answer[:-1],
        lambda answer: answer[:30],
        lambda answer: answer[:-1] + bytes([answer[-1] ^ 1]),
    ],
    ids=["status", "cut body", "cut head", "flipped bit"],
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
    monkeypatch.setattr("threadloader.datasets.s3._TRUSTED_SECONDS", seconds)
    with closing(s3.Relay(bucket)) as relay:
        for key in (s3.KEY, s3.SECOND_KEY):
            issue(key)
            assert_downloads(relay.endpoint, key=None, secret=None, profile="p")
            relay.edit = lambda answer: answer.replace(b"200", b"400", relay.keys[-1] == s3.KEY)
    assert relay.keys[4:] == [s3.KEY] * bool(seconds) + [s3.SECOND_KEY] * 4


@pytest.mark.parametrize("change", ["credentials", "endpoint"])
def test_an_equal_file_system_has_a_reader_of_its_own(bucket, monkeypatch, change):
    """Without options, two are equal whatever each has found in the environment."""
    with closing(s3.Relay(bucket)) as first, closing(s3.Relay(bucket)) as second:
        for relay, key in [(first, s3.KEY), (second, s3.SECOND_KEY)]:
            relay = first if change == "credentials" else relay
            key = s3.KEY if change == "endpoint" else key
            monkeypatch.setenv("AWS_ENDPOINT_URL_S3", relay.endpoint)
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
            relay.keys.clear()
            storage = Storage("s3://data/direct", {"skip_instance_cache": True})
            assert {name: storage.fetch(storage.prefix + name) for name in OBJECTS} == OBJECTS
            assert relay.keys == [key] * 4


def test_the_environment_does_not_override_the_options(bucket, monkeypatch):
    with closing(s3.Relay(bucket)) as relay, closing(s3.Relay(bucket)) as other:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", other.endpoint)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3.SECOND_KEY)
        monkeypatch.setenv("AWS_SESSION_TOKEN", "of-another-login")
        assert_downloads(relay.endpoint)
    assert (relay.by_s3fs, relay.keys, other.requests) == (1, [s3.KEY] * 4, [])


@needs_posix
def test_torchs_workers_may_fork_after_obstore_has_run(bucket):
    assert_downloads(bucket)
    storage, names = Storage("s3://data/direct", s3.options(bucket)), [*OBJECTS]
    dataset = Samples(4, lambda _, index: storage.fetch(storage.prefix + names[index]))
    assert list(forked_loader(dataset, None, num_workers=1, timeout=60)) == [*OBJECTS.values()]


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
        assert relay.by_s3fs == 4
        tls.load_cert_chain(identity("stranger.pem"))
        with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
            assert_downloads(relay.endpoint, **options)
    assert len(relay.requests) == 4


def test_tags_that_are_no_digests_cost_one_more_request(bucket):
    with closing(s3.Relay(bucket)) as relay:
        relay.edit = lambda answer: re.sub(rb'(?i)(etag: ")\w+', rb"\g<1>" + b"0" * 32, answer)
        assert_downloads(relay.endpoint)
    assert (relay.by_s3fs, len(relay.requests)) == (2, 5)


def test_a_variable_that_only_obstore_refuses_does_no_harm(bucket, monkeypatch):
    monkeypatch.setenv("AWS_CHECKSUM_ALGORITHM", "CRC32")
    assert_downloads(bucket)


@needs_posix
def test_a_forked_worker_leaves_alone_the_programs_own_obstore(bucket):
    source = f"""
        from obstore.store import S3Store
        from tests import s3
        from tests.loaders import Samples, forked_loader
        from threadloader.datasets.storage import Storage

        S3Store("data", client_options=dict(allow_http=True)).get("direct/first").bytes()
        storage = Storage("s3://data/direct", s3.options({bucket!r}))
        sizes = Samples(3, lambda *_: len(storage.fetch(storage.prefix + "last")))
        print(*forked_loader(sizes, None, num_workers=1, timeout=30))
    """
    assert run_script(source).split() == [str(len(OBJECTS["last"]))] * 3
