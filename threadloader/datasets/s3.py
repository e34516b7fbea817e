"""Downloads from S3 on the calling thread.

s3fs builds each request anew on one event loop, which holds the GIL three times as long as a photo
takes to decode. Even botocore's signer with http.client takes as long as the photo. So a request of
s3fs's serves as the template for the next ones, with its endpoint, region and credentials. Whatever
does not succeed at once is left to s3fs, with its retries and its errors.
"""

import hashlib
import hmac
import io
import socket
import ssl
import time
import weakref
from collections import deque
from contextlib import ExitStack, suppress
from functools import cache
from itertools import takewhile
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import quote, urlsplit

from botocore import UNSIGNED, httpchecksum

_PATTERN_SECONDS = 60  # botocore renews credentials at least 10 minutes before they expire
_PAUSE_SECONDS = 1  # after a failure, so that a server in trouble meets s3fs's back-off
_BUFFER_BYTES = 256 << 10  # most photos arrive in one call
_NO_BODY = hashlib.sha256().hexdigest()
_CHECKSUMS = getattr(httpchecksum, "_CHECKSUM_CLS", {"crc32": httpchecksum.Crc32Checksum})

Connection = tuple[socket.socket, BinaryIO]


class Template(NamedTuple):
    """The template of a bucket's GET request: all but the object's key."""

    origin: str
    folder: str  # what comes before the key in the URL's path
    headers: dict[str, str]  # with their names in lower case
    credentials: Any  # botocore's, or None for anonymous access
    region: str
    service: str

    def request(self, key: str) -> bytes:
        path, headers = self.folder + _quoted(key), self.headers
        if self.credentials:
            headers = self.signed(path, time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()))
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"GET {path} HTTP/1.1\r\n{lines}user-agent: threadloader\r\n\r\n".encode()

    def signed(self, path: str, now: str) -> dict[str, str]:
        """Returns the headers with AWS's Signature Version 4."""
        headers = self.headers | {"x-amz-content-sha256": _NO_BODY, "x-amz-date": now}
        if self.credentials.token:
            headers["x-amz-security-token"] = self.credentials.token
        names, scope = sorted(headers), f"{now[:8]}/{self.region}/{self.service}/aws4_request"
        lines, listed = "".join(f"{name}:{headers[name]}\n" for name in names), ";".join(names)
        digest = hashlib.sha256(f"GET\n{path}\n\n{lines}\n{listed}\n{_NO_BODY}".encode())
        signature = f"AWS4{self.credentials.secret_key}".encode()
        for text in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{digest.hexdigest()}"):
            signature = hmac.new(signature, text.encode(), "sha256").digest()
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={self.credentials.access_key}/{scope}, "
            f"SignedHeaders={listed}, Signature={signature.hex()}"
        )
        return headers


class _Channel:
    """A pool of connections for requests from one template. It outlasts an epoch."""

    def __init__(self, template: Template, config: Any, tls: ssl.SSLContext | None) -> None:
        self._template, self._config, self._tls = template, config, tls
        self.ends, self.has_failed = time.monotonic() + _PATTERN_SECONDS, False
        self._idle: deque[Connection] = deque()
        weakref.finalize(self, _close, self._idle)

    def get(self, key: str) -> bytes | None:
        """Returns the body of an answer that is successful, whole and intact, or else None."""
        if self.has_failed or time.monotonic() >= self.ends:
            return None
        with suppress(OSError, KeyError, ValueError), ExitStack() as closing:
            link, answers = self._connection()
            closing.push(link), closing.push(answers)
            link.sendall(self._template.request(key))
            status = answers.readline()
            if status.startswith(b"HTTP/1.1 404 "):  # says nothing about the other objects
                return None
            if status.startswith(b"HTTP/1.1 200 "):
                lines = (line.partition(b":") for line in takewhile(bytes.strip, answers))
                headers = {name.lower(): value.strip() for name, _, value in lines}
                body = answers.read(length := int(headers[b"content-length"]))
                if len(body) == length and _is_intact(body, headers):
                    if headers.get(b"connection") != b"close":
                        closing.pop_all()
                        self._idle.append((link, answers))
                    return body
        self.ends, self.has_failed = time.monotonic() + _PAUSE_SECONDS, True
        return None

    def _connection(self) -> Connection:
        with suppress(IndexError):
            return self._idle.pop()
        url = urlsplit(self._template.origin)
        address = url.hostname, url.port or (443 if self._tls else 80)
        link = socket.create_connection(address, self._config.connect_timeout)
        link.settimeout(self._config.read_timeout)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if self._tls:
            link = self._tls.wrap_socket(link, server_hostname=url.hostname)
        return link, io.BufferedReader(link.makefile("rb", 0), _BUFFER_BYTES)


class S3Reader:
    """Stands in for `cat_file` of an s3fs file system. Any thread may call it.

    It reads private attributes of botocore's. Where one is missing, s3fs makes every request.
    """

    def __init__(self, files: Any) -> None:
        self._files, self._client = files, files.s3
        self._templates: dict[str, Template] = {}  # of s3fs's latest request, by bucket
        self._channels: dict[str, _Channel] = {}
        self._client.meta.events.register_last("before-sign.s3.GetObject", self._learn)

    def cat_file(self, path: str) -> bytes:
        bucket, key, version = self._files.split_path(path)
        channel = self._channels.get(bucket)
        if channel and not version and (body := channel.get(key)) is not None:
            return body
        body = self._files.cat_file(path)  # it retries, follows redirects and renews credentials
        channel = self._channels.get(bucket)
        if channel is None or time.monotonic() >= channel.ends:
            with suppress(AttributeError, KeyError):
                self._open_channel(bucket)
        return body

    def _open_channel(self, bucket: str) -> None:
        """Opens a channel, unless s3fs is set to connect or to pace its requests in its own way."""
        template, config = self._templates.pop(bucket), self._client.meta.config
        # aiobotocore keeps a session for each proxy, so there is none under this key if it has one.
        tls = self._client._endpoint.http_session._sessions[None].connector._ssl
        if config.retries["mode"] == "adaptive" or {*config.connector_args} - {"keepalive_timeout"}:
            return
        if template.origin.startswith("http://"):
            self._channels[bucket] = _Channel(template, config, None)
        elif isinstance(tls, ssl.SSLContext):
            self._channels[bucket] = _Channel(template, config, tls)

    async def _learn(self, request: Any, request_signer: Any, **signing: Any) -> None:
        """botocore calls this for each request of s3fs's. An unusual one gives no template."""
        with suppress(AttributeError, KeyError):
            target, version = request.context["input_params"], signing["signature_version"]
            url, key = urlsplit(request.url), _quoted(target["Key"])
            if version not in ("s3v4", UNSIGNED) or url.query or not url.path.endswith(key):
                return
            scope, credentials = request.context.get("signing", {}), None
            region = scope.get("region", signing["region_name"])
            service = scope.get("signing_name", signing["signing_name"])
            if version is not UNSIGNED:
                signer = await request_signer.get_auth_instance(service, region, version)
                credentials = signer.credentials
            given = {name.lower(): value for name, value in request.headers.items()}
            headers = {name: value for name, value in given.items() if name.startswith("x-amz-")}
            headers["host"] = url.netloc
            origin, folder = f"{url.scheme}://{url.netloc}", url.path.removesuffix(key)
            template = Template(origin, folder, headers, credentials, region, service)
            self._templates[target["Bucket"]] = template


reader_for = cache(S3Reader)  # fsspec's file systems are equal if their options and process are


def _quoted(key: str) -> str:
    return quote(key, safe="/~")


def _close(connections: deque[Connection]) -> None:
    for link, answers in connections:
        answers.close()
        link.close()


def _is_intact(body: bytes, headers: dict[bytes, bytes]) -> bool:
    for name, kind in _CHECKSUMS.items():
        expected = headers.get(f"x-amz-checksum-{name}".encode())
        if expected and b"-" not in expected:  # which marks a checksum of checksums
            return kind().handle(body).encode() == expected
    return b"transfer-encoding" not in headers
