"""Downloads from S3 on the calling thread.

s3fs builds each request anew on one event loop, which holds the GIL three times as long as a photo
takes to decode. Even botocore's signer with http.client takes as long as the photo. So a request of
s3fs's serves as the pattern for the next ones, with its endpoint, region and credentials. Whatever
does not succeed at once is left to s3fs, with its retries and its errors.
"""

import hashlib
import hmac
import socket
import ssl
import time
from collections import deque
from contextlib import ExitStack, suppress
from functools import cache
from itertools import takewhile
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import SplitResult, quote, urlsplit

from botocore import UNSIGNED, httpchecksum
from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies

_MOST_MISSES_IN_A_ROW = 1000  # more than all connections breaking at once would cause
_BUFFER_BYTES = 256 << 10  # most photos arrive in one call
_NO_BODY = hashlib.sha256().hexdigest()
_CHECKSUMS = {
    b"x-amz-checksum-crc32": httpchecksum.Crc32Checksum,
    b"x-amz-checksum-sha1": httpchecksum.Sha1Checksum,
    b"x-amz-checksum-sha256": httpchecksum.Sha256Checksum,
}


class Pattern(NamedTuple):
    """A bucket's GET request, less the object's key."""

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


class _Host:
    """The connections to one server. They outlast an epoch's threads."""

    def __init__(self, url: SplitResult, client: Any) -> None:
        """Takes the client's timeouts, and trusts the certificates that it trusts."""
        self._idle: deque[tuple[socket.socket, BinaryIO]] = deque()
        self._config, self._tls = client.meta.config, None
        self._address = url.hostname, url.port or (443 if url.scheme == "https" else 80)
        if url.scheme == "https":
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if (verify := client._endpoint.http_session._verify) is False:
                self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE
            else:
                self._tls.load_verify_locations(get_cert_path(verify))

    def get(self, request: bytes) -> bytes | None:
        """Returns the body of an answer that is successful, whole and intact, or else None."""
        with suppress(OSError, KeyError, ValueError), ExitStack() as closing:
            link, answers = self._connection()
            closing.push(link), closing.push(answers)
            link.sendall(request)
            if answers.readline().startswith(b"HTTP/1.1 200 "):
                lines = (line.partition(b":") for line in takewhile(bytes.strip, answers))
                headers = {name.lower(): value.strip() for name, _, value in lines}
                body = answers.read(length := int(headers[b"content-length"]))
                if len(body) == length and _is_intact(body, headers):
                    if headers.get(b"connection") != b"close":
                        closing.pop_all()
                        self._idle.append((link, answers))
                    return body
        return None

    def _connection(self) -> tuple[socket.socket, BinaryIO]:
        with suppress(IndexError):
            return self._idle.pop()
        link = socket.create_connection(self._address, self._config.connect_timeout)
        link.settimeout(self._config.read_timeout)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if self._tls:
            link = self._tls.wrap_socket(link, server_hostname=self._address[0])
        return link, link.makefile("rb", _BUFFER_BYTES)


class S3Reader:
    """Stands in for `cat_file` of an s3fs file system. Any thread may call it."""

    def __init__(self, files: Any) -> None:
        self._files, self._client = files, files.s3
        self._patterns: dict[str, Pattern] = {}  # by bucket
        self._hosts: dict[str, _Host] = {}  # by origin
        self._misses = 0  # objects that only s3fs could get
        self._client.meta.events.register_last("before-sign.s3.GetObject", self._learn)

    def cat_file(self, path: str) -> bytes:
        bucket, key, version = self._files.split_path(path)
        pattern = self._patterns.get(bucket)
        if pattern is None or version or self._misses > _MOST_MISSES_IN_A_ROW:
            return self._files.cat_file(path)
        if (body := self._hosts[pattern.origin].get(pattern.request(key))) is not None:
            self._misses = 0
            return body
        # It retries, follows a redirect or renews the credentials, and so renews the pattern.
        body = self._files.cat_file(path)
        self._misses += 1
        return body

    async def _learn(self, request: Any, request_signer: Any, **signing: Any) -> None:
        """botocore calls this for each request of s3fs's. An unusual one gives no pattern."""
        with suppress(AttributeError, KeyError):  # in a botocore that keeps these elsewhere
            target, config = request.context["input_params"], self._client.meta.config
            url, key = urlsplit(request.url), _quoted(target["Key"])
            origin, version = f"{url.scheme}://{url.netloc}", signing["signature_version"]
            proxies = get_environ_proxies(origin) if config.proxies is None else config.proxies
            is_plain = version in ("s3v4", UNSIGNED) and url.path.endswith(key) and not url.query
            if not is_plain or config.client_cert or url.scheme in proxies:
                return
            scope, credentials = request.context.get("signing", {}), None
            region = scope.get("region", signing["region_name"])
            service = scope.get("signing_name", signing["signing_name"])
            if version is not UNSIGNED:
                signer = await request_signer.get_auth_instance(service, region, version)
                credentials = signer.credentials
            if origin not in self._hosts:
                self._hosts[origin] = _Host(url, self._client)
            given = {name.lower(): value for name, value in request.headers.items()}
            headers = {name: value for name, value in given.items() if name.startswith("x-amz-")}
            headers["host"], folder = url.netloc, url.path.removesuffix(key)
            pattern = Pattern(origin, folder, headers, credentials, region, service)
            self._patterns[target["Bucket"]] = pattern


reader_for = cache(S3Reader)  # fsspec's file systems are equal if their options and process are


def _quoted(key: str) -> str:
    return quote(key, safe="/~")


def _is_intact(body: bytes, headers: dict[bytes, bytes]) -> bool:
    for name, kind in _CHECKSUMS.items():
        if name in headers and b"-" not in headers[name]:  # which marks a checksum of checksums
            return kind().handle(body).encode() == headers[name]
    return b"transfer-encoding" not in headers
