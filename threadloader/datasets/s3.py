"""Downloads from S3 through obstore, without the GIL.

s3fs builds each request on one event loop, which holds the GIL longer than a photo takes to decode.
So it makes only the first, which shows obstore the endpoint, the region and the credentials.
Whatever does not succeed at once is left to s3fs, with its retries and its errors.
"""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from botocore import UNSIGNED
from botocore.utils import get_environ_proxies
from obstore.exceptions import BaseError
from obstore.store import S3Store

_TRUSTED_SECONDS = 60  # botocore renews credentials at least 10 minutes before they expire
_PAUSE_SECONDS = 1  # after a failure, so that a server in trouble meets s3fs's back-off
_LOGIN = "access_key_id", "secret_access_key", "token"


class _Target(NamedTuple):
    """Where and as whom s3fs has asked for one of a bucket's objects."""

    endpoint: str  # all of the URL that comes before the key
    region: str
    credentials: tuple[str, str, str | None] | None  # None for anonymous access
    requester_pays: bool


class _Bucket:
    def __init__(self, name: str, target: _Target, config: Any) -> None:
        login = dict(zip(_LOGIN, target.credentials or (), strict=False), expires_at=None)
        # Every setting is given, or obstore would take it from the environment.
        settings: Any = {
            **dict.fromkeys(["endpoint", "aws_endpoint_url_s3"], target.endpoint),
            "virtual_hosted_style_request": True,  # so that it adds nothing to the endpoint
            "region": target.region,
            "skip_signature": target.credentials is None,
            "request_payer": target.requester_pays,
            "credential_provider": lambda: login,
            "retry_config": {"max_retries": 0},
            "client_options": {
                "allow_http": True,
                "allow_invalid_certificates": False,
                "connect_timeout": timedelta(seconds=config.connect_timeout or 60),
                "timeout": timedelta(seconds=config.read_timeout or 60),
            },
        }
        self.target, self._store = target, S3Store(name, **settings)
        self.ends, self.has_failed = 0.0, False  # at `ends`, s3fs is asked again
        self._has_digests = True  # an ETag is the MD5, unless the bucket encrypts with KMS

    def get(self, key: str, again: Callable[[], bytes]) -> bytes | None:
        """`again` has s3fs download it, which verifies the object's checksum."""
        # obstore would drop a slash at either end, and so ask for another object.
        if self.has_failed or time.monotonic() >= self.ends or key != key.strip("/"):
            return None
        try:
            answer = self._store.get(key)
            tag, body = (answer.meta["e_tag"] or "").strip('"'), bytes(answer.bytes())
        except (FileNotFoundError, ValueError):  # which say nothing about the other objects
            return None
        except Exception:
            self.ends, self.has_failed = time.monotonic() + _PAUSE_SECONDS, True
            return None
        is_checked = self._has_digests and len(tag) == 32
        if is_checked and hashlib.md5(body, usedforsecurity=False).hexdigest() != tag:
            body, first = again(), body
            self._has_digests = body != first
        return body


class S3Reader:
    """Stands in for `cat_file` of an s3fs file system. Any thread may call it."""

    def __init__(self, files: Any) -> None:
        self._files, self.client = files, files.s3
        self._targets: dict[str, _Target] = {}  # of s3fs's latest request, by bucket
        self._buckets: dict[str, _Bucket] = {}
        self.client.meta.events.register_last("before-sign.s3.GetObject", self._learn)

    def cat_file(self, path: str) -> bytes:
        name, key, version = self._files.split_path(path)
        bucket = self._buckets.get(name)
        by_s3fs = partial(self._files.cat_file, path)
        if bucket and not version and (body := bucket.get(key, by_s3fs)) is not None:
            return body
        body = by_s3fs()  # it retries, follows redirects and renews credentials
        is_due = bucket is None or time.monotonic() >= bucket.ends
        if is_due and (target := self._targets.pop(name, None)):
            with suppress(BaseError):  # obstore refuses values in the environment that s3fs takes
                if bucket is None or bucket.target != target:
                    bucket = self._buckets[name] = _Bucket(name, target, self.client.meta.config)
                bucket.ends, bucket.has_failed = time.monotonic() + _TRUSTED_SECONDS, False
        return body

    async def _learn(self, request: Any, request_signer: Any, **signing: Any) -> None:
        """botocore calls this for each request of s3fs's. An unusual one gives no target."""
        with suppress(AttributeError, KeyError):
            asked, version = request.context["input_params"], signing["signature_version"]
            scope, ending = request.context.get("signing", {}), f"/{quote(asked['Key'], '/~')}"
            region, credentials = scope.get("region", signing["region_name"]), None
            is_plain = version in ("s3v4", UNSIGNED) and scope.get("signing_name", "s3") == "s3"
            is_plain &= request.url.endswith(ending) and not urlsplit(request.url).query
            if not (is_plain and _connects_plainly(self.client, request.url)):
                return
            if version is not UNSIGNED:
                found = (await request_signer.get_auth_instance("s3", region, version)).credentials
                credentials = found.access_key, found.secret_key, found.token
            pays = "x-amz-request-payer" in request.headers
            endpoint = request.url.removesuffix(ending)
            self._targets[asked["Bucket"]] = _Target(endpoint, region, credentials, pays)


def _connects_plainly(client: Any, url: str) -> bool:
    """False if s3fs is set to connect, to trust or to pace its requests in a way of its own."""
    config = client.meta.config
    if config.proxies or get_environ_proxies(url) or config.retries["mode"] == "adaptive":
        return False
    has_own_trust = config.client_cert or client._endpoint.http_session._verify is not True
    has_options = {*config.connector_args} - {"keepalive_timeout"}
    return not (has_options or has_own_trust and url.startswith("https:"))


def reader_for(files: Any) -> S3Reader:
    """The reader of this very file system. An equal one may have found other credentials."""
    reader = vars(files).get("_threadloader_reader")
    if reader is None or reader.client is not files.s3:
        reader = files._threadloader_reader = S3Reader(files)
    return reader
