"""An HTTP and an SFTP server on loopback, each of which serves a local folder."""

import html
import io
import os
import socket
import threading
import uuid
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest


class _Index(SimpleHTTPRequestHandler):
    """Python's own pages, or with a `style` those that other servers write."""

    def list_directory(self, path):
        if not self.server.style:
            return super().list_directory(path)
        start = self.path if self.server.style == "absolute" else "./"
        names = (each.name + "/" * each.is_dir() for each in os.scandir(path))
        links = ["./", "../", "?C=N;O=D", "#top", "/", *(start + quote(n, "/&'") for n in names)]
        page = "".join(f'<a href="{html.escape(each)}">.</a>' for each in links * 2).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        return io.BytesIO(page)

    def log_message(self, *_):
        pass


@contextmanager
def http(folder, style=None):
    pytest.importorskip("aiohttp")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Index, directory=folder)) as server:
        server.style = style
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def sftp():
    """Yields the start of a URL and its storage options. Paths are the machine's own."""
    paramiko = pytest.importorskip("paramiko")
    password, key, links = uuid.uuid4().hex, paramiko.ECDSAKey.generate(), []
    describe = paramiko.SFTPAttributes.from_stat

    class Login(paramiko.ServerInterface):
        def check_auth_password(self, _, given):
            return paramiko.AUTH_SUCCESSFUL if given == password else paramiko.AUTH_FAILED

        def check_channel_request(self, *_):
            return paramiko.OPEN_SUCCEEDED

    class Files(paramiko.SFTPServerInterface):
        def list_folder(self, path):
            return [describe(os.lstat(each), each.name) for each in os.scandir(path)]

        def stat(self, path):
            return describe(os.stat(path)) if os.path.exists(path) else paramiko.SFTP_NO_SUCH_FILE

        def canonicalize(self, path):
            return os.path.realpath(path)

        def open(self, path, *_):
            handle = paramiko.SFTPHandle()
            handle.readfile = open(path, "rb")  # noqa: SIM115  the handle closes it
            handle.stat = lambda: self.stat(path)
            return handle

    def serve():
        with suppress(OSError):
            while True:
                links.append(link := paramiko.Transport(listener.accept()[0]))
                link.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                link.add_server_key(key)
                link.set_subsystem_handler("sftp", paramiko.SFTPServer, Files)
                link.start_server(threading.Event(), Login())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        login = {"username": "test", "password": password}
        try:
            yield (
                f"sftp://127.0.0.1:{listener.getsockname()[1]}",
                login | {"look_for_keys": False, "allow_agent": False},
            )
        finally:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            for link in links:
                link.close()
