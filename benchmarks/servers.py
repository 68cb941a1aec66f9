"""Object stores on loopback, and a proxy that makes them slow or unreliable. The tests use them too."""

import contextlib
import http.client
import math
import os
import random
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Literal
from unittest import mock

TOOLS = Path(__file__).resolve().parents[1] / ".venv-servers/bin"
S3_KEYS = dict(AWS_ACCESS_KEY_ID="loopback-key", AWS_SECRET_ACCESS_KEY="loopback-secret")
PIECE_BYTES = 1 << 20
SHAPED_PIECE_BYTES = 1 << 17
START_SECONDS = 120

# The emulator serves one request at a time, so the others must be able to queue. It also gives the size of a
# composed object as a number, where Google gives a string and rclone insists on one. And it knows nothing of
# preconditions, of deleteSourceObjects or of a copy's metadata, nor tells the generation of a download.
GCS_EMULATOR = """
import re, socketserver, sys
from http import HTTPStatus
from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.server import HANDLERS, create_server

WITH_GENERATIONS = ("insert", "compose", "rewrite", "delete", "download", "get")

def generation_in(storage, bucket, name):
    try:
        return storage.get_file_obj(bucket, name)["generation"]
    except NotFound:
        return "0"

def generation(storage, request, name):
    return generation_in(storage, request.params["bucket_name"], name)

def with_generations(handler):
    def handle(request, response, storage):
        body, query, source = request.data, request.query, request.params.get("object_id")
        target = request.params.get("dest_object_id") or source or query.get("name", [None])[0]
        found = generation(storage, request, target or (body or {}).get("meta", body or {}).get("name"))
        if handler in (objects.download, objects.get):
            response["X-Goog-Generation"] = found
        if query.get("sourceGeneration") not in (None, [source and generation(storage, request, source)]):
            response.status = HTTPStatus.NOT_FOUND
        elif query.get("ifGenerationMatch", [found]) != [found]:
            is_gone = handler is objects.delete and found == "0"
            response.status = HTTPStatus.NOT_FOUND if is_gone else HTTPStatus.PRECONDITION_FAILED
        else:
            handler(request, response, storage)
            if handler is objects.rewrite and body and response.status == 200:
                bucket = request.params["bucket_name"]
                storage.patch_object(bucket, target, storage.get_file_obj(bucket, target) | body)
            if handler is objects.compose and body.get("deleteSourceObjects") and response.status == 200:
                for part in body["sourceObjects"]:
                    storage.delete_file(request.params["bucket_name"], part["name"])
    return handle

def delete_in_batch(request, item, storage, bucket, name, meta, response):
    if item["wanted"] in ([], [generation_in(storage, bucket, name)]):
        return objects._batch_delete(request, item, storage, bucket, name, meta, response)
    response.write("HTTP/1.1 412 Precondition Failed\\r\\n\\r\\n")
    return True

parse_item = server._parse_batch_item
server._parse_batch_item = lambda item: parse_item(item) | dict(
    wanted=re.findall("ifGenerationMatch=([0-9]+)", item.get_payload())
)
objects._BATCH_METHOD_HANDLERS["DELETE"] = delete_in_batch

for _, handlers in HANDLERS:
    for method, handler in handlers.items():
        if handler.__module__ == objects.__name__ and handler.__name__ in WITH_GENERATIONS:
            handlers[method] = with_generations(handler)
describe = objects._make_object_resource
objects._make_object_resource = lambda *args, **more: (
    (found := describe(*args, **more)) | dict(size=str(found["size"]))
)
socketserver.TCPServer.request_queue_size = 256
create_server("127.0.0.1", int(sys.argv[1]), in_memory=True).run()
"""

CLOUD_PREFIXES = ("AWS_", "CLOUDSDK_", "GCE_", "GOOGLE_", "MINIO_", "RCLONE_", "STORAGE_EMULATOR")
HUB_TOKENS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")


def leave_the_clouds() -> socket.socket:
    """Hides the user's credentials from this process and its children, and points every cloud address at
    the socket that it returns, which refuses all connections."""
    closed = socket.socket()
    closed.bind(("127.0.0.1", 0))
    host = f"127.0.0.1:{closed.getsockname()[1]}"
    for name in list(os.environ):
        if name.startswith(CLOUD_PREFIXES) or name in HUB_TOKENS:
            del os.environ[name]
    absent = "/nonexistent"
    os.environ.update(
        AWS_CONFIG_FILE=absent,
        AWS_SHARED_CREDENTIALS_FILE=absent,
        AWS_ENDPOINT_URL=f"http://{host}",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_EC2_METADATA_SERVICE_ENDPOINT=f"http://{host}",
        CLOUDSDK_CONFIG=absent,
        CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE=f"http://{host}/storage/v1/",
        STORAGE_EMULATOR_HOST=f"http://{host}",
        GCE_METADATA_HOST=host,
        GCE_METADATA_IP=host,
        NO_GCE_CHECK="true",
        HF_TOKEN_PATH=absent,
        no_proxy=",".join(
            filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"])
        ),
    )
    return closed


def tool(name: str) -> str:
    """The copy that scripts/install-servers.sh made, or else the system's."""
    return str(TOOLS / name) if (TOOLS / name).exists() else name


@contextlib.contextmanager
def serving(command: Callable[[int], Sequence[str]], probe: str, **environment: str) -> Iterator[str]:
    """Runs `command(port)`, and gives its URL once the path `probe` answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(command(port), stdout=log, stderr=log, env=os.environ | environment)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not answers(url + probe):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command(port)[0]} did not start:\n{log.read()}")
                time.sleep(0.05)
            yield url
        finally:
            server.kill()
            server.wait()


def answers(url: str) -> bool:
    try:
        with urllib.request.urlopen(url, timeout=START_SECONDS):
            return True
    except OSError:
        return False


def minio(folder: Path) -> contextlib.AbstractContextManager[str]:
    """An S3 server that keeps its objects in `folder`, and takes S3_KEYS."""
    return serving(
        lambda port: [
            *(tool("minio"), "server", str(folder / "data"), "--quiet"),
            *("--address", f"127.0.0.1:{port}", "--certs-dir", str(folder / "certs")),
        ],
        "/minio/health/cluster",
        HOME=str(folder),
        MINIO_ROOT_USER=S3_KEYS["AWS_ACCESS_KEY_ID"],
        MINIO_ROOT_PASSWORD=S3_KEYS["AWS_SECRET_ACCESS_KEY"],
        MINIO_UPDATE="off",
        MINIO_CALLHOME_ENABLE="off",
        MINIO_BROWSER="off",
    )


def gcs_emulator() -> contextlib.AbstractContextManager[str]:
    return serving(lambda port: [sys.executable, "-c", GCS_EMULATOR, str(port)], "/")


def s3_environment(url: str) -> dict[str, str]:
    """Leads tensorferry's s3://BUCKET and rclone's s3:BUCKET to the server at `url`."""
    return S3_KEYS | dict(
        AWS_ENDPOINT_URL=url,
        RCLONE_CONFIG_S3_TYPE="s3",
        RCLONE_CONFIG_S3_PROVIDER="Minio",
        RCLONE_CONFIG_S3_ENDPOINT=url,
        RCLONE_CONFIG_S3_ACCESS_KEY_ID=S3_KEYS["AWS_ACCESS_KEY_ID"],
        RCLONE_CONFIG_S3_SECRET_ACCESS_KEY=S3_KEYS["AWS_SECRET_ACCESS_KEY"],
    )


@contextlib.contextmanager
def own_s3(parent: Path) -> Iterator[str]:
    """An empty S3 server below `parent`, which is the only cloud that the environment knows meanwhile."""
    with (
        mock.patch.dict(os.environ),
        leave_the_clouds(),
        tempfile.TemporaryDirectory(dir=parent) as folder,
        minio(Path(folder)) as url,
    ):
        os.environ.update(s3_environment(url))
        yield url


def rclone(*args: object) -> list[str]:
    return [tool("rclone"), "--config", os.devnull, *map(str, args)]


class Server(ThreadingHTTPServer):
    """Serves on loopback from threads of this process, inside a `with` block."""

    request_queue_size = 256
    block_on_close = False

    def __init__(self, handler: type[BaseHTTPRequestHandler]) -> None:
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self) -> Any:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError | http.client.HTTPException):
            super().handle_error(request, client_address)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    piece_bytes = PIECE_BYTES

    def serve(self) -> None:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Callable[[], None]:
        if name.startswith("do_"):
            return self.serve
        raise AttributeError(name)

    def log_message(self, *_: object) -> None:
        pass

    def body(self) -> Iterator[bytes]:
        left = int(self.headers.get("Content-Length", 0))
        while left:
            piece = self.rfile.read(min(left, self.piece_bytes))
            if not piece:
                raise ConnectionResetError
            left -= len(piece)
            yield piece

    def reply(self, status: int, body: bytes = b"", headers: Mapping[str, str] = {}) -> None:
        self.send_response_only(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@dataclass
class Request:
    method: str
    path: str
    headers: dict[str, str]  # by their names in lower case


# A status, or a status with a body and headers, is answered in the server's place. The words reset the
# connection: before the server hears the request, after it has done it, or halfway through its answer.
# Only "garble" does not: it flips a bit of the request's body.
Fault = int | tuple[int, bytes, dict[str, str]] | Literal["reset", "lose", "cut", "garble"]
FAULTS: Sequence[Fault] = (429, 500, 503, "reset", "lose", "cut")


@dataclass(frozen=True)
class Link:
    """A network's latency in seconds, and its rates in bytes a second. Each direction has these rates."""

    delay: float
    connection_rate: float
    total_rate: float


SLOW_LINK = Link(delay=0.04, connection_rate=5e6, total_rate=60e6)


class Meter:
    """Counts the bytes that pass one point, and says when they may."""

    # A thread that wakes this late still gets the full rate.
    SLACK_SECONDS = 0.02

    def __init__(self) -> None:
        self.bytes, self.free_at, self.lock = 0, 0.0, threading.Lock()

    def book(self, count: int, rate: float) -> float:
        """Returns the time by which `count` more bytes have passed."""
        with self.lock:
            self.bytes += count
            self.free_at = max(self.free_at, time.monotonic() - self.SLACK_SECONDS) + count / rate
            return self.free_at


class Proxy(Server):
    """Forwards to `upstream` after `delay` seconds and over `link`, unless `fault(request)` gives one.

    `uploaded.bytes` and `downloaded.bytes` count the bodies. They, `delay` and `link` may be set at any time.
    """

    def __init__(self, upstream: str, delay: float = 0, link: Link | None = None) -> None:
        super().__init__(Forwarder)
        self.upstream, self.delay, self.link = upstream.removeprefix("http://"), delay, link
        self.uploaded, self.downloaded = Meter(), Meter()
        self.fault: Callable[[Request], Fault | None] = lambda _: None
        self.requests: list[Request] = []
        self.faults: list[Fault] = []

    def fail_one_in(self, count: int) -> None:
        draw = random.Random(0)
        self.fault = lambda _: draw.choice(FAULTS) if draw.randrange(count) == 0 else None


class Forwarder(Handler):
    server: Proxy

    def handle(self) -> None:
        self.meter = Meter()
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as self.upstream:
            super().handle()

    def carry(self, piece: bytes, direction: Meter) -> bytes:
        """Returns `piece` once it has crossed the link."""
        link = self.server.link
        due = direction.book(len(piece), link.total_rate if link else math.inf)
        if link:
            due = max(due, self.meter.book(len(piece), link.connection_rate))
            time.sleep(max(due - time.monotonic(), 0))
        return piece

    def body(self) -> Iterator[bytes]:
        return (self.carry(piece, self.server.uploaded) for piece in super().body())

    def serve(self) -> None:
        link = self.server.link
        self.piece_bytes = SHAPED_PIECE_BYTES if link else PIECE_BYTES
        request = Request(
            self.command, self.path, {name.lower(): text for name, text in self.headers.items()}
        )
        self.server.requests.append(request)
        time.sleep(self.server.delay + (link.delay if link else 0))
        if fault := self.server.fault(request):
            self.server.faults.append(fault)
        if isinstance(fault, int | tuple):
            for _ in self.body():
                pass
            return self.reply(fault) if isinstance(fault, int) else self.reply(*fault)
        if fault == "reset":
            return self.reset()
        headers = {name: text for name, text in request.headers.items() if name != "expect"}
        body = self.body() if "content-length" in headers else None
        if body and fault == "garble":
            body = (bytes([piece[0] ^ 1]) + piece[1:] for piece in body)
        self.upstream.request(self.command, self.path, body, headers)
        answer = self.upstream.getresponse()
        if fault == "lose":
            return self.reset()
        self.relay(answer, fault == "cut")

    def relay(self, answer: http.client.HTTPResponse, cut: bool) -> None:
        whole = answer.read() if answer.length is None else b""
        left = answer.length or len(whole)
        headers = {name.title(): text for name, text in answer.getheaders()}
        headers.setdefault("Content-Length", str(left))
        for name in ("Connection", "Transfer-Encoding"):
            headers.pop(name, None)
        left = left // 2 if cut else left
        self.reply(answer.status, self.carry(whole[:left], self.server.downloaded), headers)
        while not whole and (piece := answer.read(min(left, self.piece_bytes))):
            self.wfile.write(self.carry(piece, self.server.downloaded))
            left -= len(piece)
        answer.close()
        if cut:
            self.reset()

    def reset(self) -> None:
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True
