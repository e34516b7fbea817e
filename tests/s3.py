"""A real S3 server on loopback, and a relay that delays, counts or cuts off its requests."""

import asyncio
import json
import os
import re
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

KEY, SECOND_KEY, SECRET = "dummy-key", "second-dummy-key", "dummy-secret"
NO_RETRIES = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}


def environment(endpoint):
    """Keeps any client, also one without options, from the real AWS and its metadata address."""
    return {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "no_proxy": "127.0.0.1",
        "NO_PROXY": "127.0.0.1",
    }


def options(endpoint, **more):
    return {"endpoint_url": endpoint, "key": KEY, "secret": SECRET, **more}


def client(endpoint):
    import s3fs

    files = s3fs.S3FileSystem(**options(endpoint), skip_instance_cache=True)
    files.batch_size = 1  # a young server fails uploads that overlap, and retries take seconds
    return files


def _free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


@contextmanager
def seaweedfs(folder):
    """Runs the server with its data in `folder`, and gives its endpoint."""
    logins = [{"accessKey": key, "secretKey": SECRET} for key in (KEY, SECOND_KEY)]
    user = {"name": "tests", "credentials": logins, "actions": ["Admin", "Read", "List", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    parts = ("s3", "master", "volume", "filer")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    flags = {
        **ports,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 50,
        "volume.minFreeSpace": 0,
        "s3": "true",
        "s3.port.iceberg": 0,
        "s3.config": "s3.json",
        "s3.localSocket": "s3.sock",
        "filer.localSocket": "filer.sock",
        "dir": folder,
    }
    command = ["weed", "-logtostderr", "server", *(f"-{name}={v}" for name, v in flags.items())]
    with open(folder / "log", "w") as log:
        # A young server makes one volume at once, and any further ones only after 15 s.
        variables = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        server = subprocess.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while not _listens(ports["s3.port"]):
            assert server.poll() is None, (folder / "log").read_text()
            assert time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.1)
        yield f"http://127.0.0.1:{ports['s3.port']}"
    finally:
        server.kill()
        server.wait()
        for part in parts:  # no flag moves these
            Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock").unlink(True)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Relay:
    """Passes requests without a body on to `endpoint`, each after `delay` seconds.

    `edit` may change an answer. With `remembers`, a repeated request gets the first one's answer.
    """

    def __init__(self, endpoint, delay=0.0, tls=None, remembers=False):
        self.delay, self.requests, self.edit = delay, [], lambda answer: answer
        self.by_s3fs = 0  # requests that came through botocore
        self.keys = []  # the access key of each request
        self._answers = {} if remembers else None
        self._port, self._loop = int(endpoint.rpartition(":")[2]), asyncio.new_event_loop()
        start = asyncio.start_server(self._serve, "127.0.0.1", ssl=tls)
        self._server = self._loop.run_until_complete(start)
        port = self._server.sockets[0].getsockname()[1]
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def close(self):
        """Goes away as a server does: connections break, and new ones are refused."""
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._end_connections(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _end_connections(self):
        self._server.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve(self, requests, back):
        with ExitStack() as stack, suppress(EOFError, OSError, asyncio.CancelledError):
            stack.callback(back.close)
            answers, onward = await asyncio.open_connection("127.0.0.1", self._port)
            stack.callback(onward.close)
            while request := await requests.readuntil(b"\r\n\r\n"):
                self.requests.append(name := request.partition(b" HTTP/")[0].decode())
                self.by_s3fs += b"botocore" in request
                self.keys += re.findall("Credential=([^/]*)", request.decode())
                await asyncio.sleep(self.delay)
                if (answer := (self._answers or {}).get(name)) is None:
                    onward.write(request)
                    answer = await _read_answer(answers, has_body=not name.startswith("HEAD"))
                if self._answers is not None:
                    self._answers[name] = answer
                back.write(edited := self.edit(answer))
                if len(edited) < len(answer):
                    return


async def _read_answer(stream, has_body):
    head = await stream.readuntil(b"\r\n\r\n")
    if length := re.search(rb"(?i)content-length: (\d+)", head):
        return head + await stream.readexactly(int(length[1]) * has_body)
    while has_body:  # in chunks, of which the last is empty
        line = await stream.readline()
        head += line + await stream.readexactly(int(line, 16) + 2)
        has_body = int(line, 16)
    return head
