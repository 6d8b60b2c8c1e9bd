"""The daemon's side of an attachment: a connection whose end is the lease's."""

import contextlib
import http.client
import json
import os
import re
import socket
import threading
import urllib.parse
from http import HTTPStatus
from pathlib import Path
from typing import Any

_VOLUME_SOCKET = ".stoke.sock"
_DESCRIBE_SECONDS = 60  # The daemon may have to list the model at its source.


class StokeError(RuntimeError):
    """The daemon refused, or cannot be reached. `status` is the HTTP status, or 0."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def default_socket() -> str:
    """The socket that the `stoke` command would use."""
    runtime = os.environ.get("XDG_RUNTIME_DIR") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    own = Path(runtime, "stoke", "stoke.sock")
    return os.environ.get("STOKE_SOCKET") or (str(own) if os.geteuid() and own.exists() else "/run/stoke/stoke.sock")


def _volumes() -> list[Path]:
    """The pod's volumes that have a socket. A node's own table has every pod's, under the kubelet's folder."""
    rows = (line.split() for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines())
    points = (re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), row[1]) for row in rows if row[0] == "stoke-attach")
    return [Path(point) for point in points if "/kubernetes.io~csi/" not in point]


def volume_of(path: str) -> Path | None:
    """The innermost volume with a socket that a path lies in."""
    return max((volume for volume in _volumes() if Path(path).is_relative_to(volume)), default=None)


def _places(model: str, path: str | None) -> list[tuple[str, str]]:
    """The sockets that may have a model, each with the model's name there."""
    volumes = _volumes()
    for volume in sorted(volumes, reverse=True):
        if Path(model).is_relative_to(volume) and path in (None, str(volume / _VOLUME_SOCKET)):
            return [(str(volume / _VOLUME_SOCKET), f"./{Path(model).relative_to(volume)}".removesuffix("/."))]
    if path or not volumes or os.environ.get("STOKE_SOCKET") or os.path.exists(default_socket()):
        return [(path or default_socket(), model)]
    return [(str(volume / _VOLUME_SOCKET), model) for volume in volumes]


def _authorization() -> str:
    """The header for the token in STOKE_TOKEN_FILE. Without one, the daemon goes by this process's user."""
    path = os.environ.get("STOKE_TOKEN_FILE")
    if not path:
        return ""
    try:
        (token,) = Path(path).read_text(encoding="utf-8-sig").split()
    except (OSError, ValueError):
        raise StokeError("STOKE_TOKEN_FILE does not name a readable file with one word in it") from None
    return f"Authorization: Bearer {token}\r\n"


def _call(path: str, route: str, request: dict[str, Any]) -> tuple[socket.socket, dict[str, Any], int]:
    body = json.dumps(request).encode()
    head = f"POST {route} HTTP/1.1\r\nHost: stoke\r\n{_authorization()}Content-Length: {len(body)}\r\n\r\n"
    with contextlib.ExitStack() as undo:
        connection = undo.enter_context(socket.socket(socket.AF_UNIX))
        try:
            connection.settimeout(None)  # A cold load takes as long as it takes.
            connection.connect(path)
            connection.sendall(head.encode() + body)
            # The descriptor comes with the first byte of the status line.
            _, fds, _, _ = socket.recv_fds(connection, 1, 1)
            for fd in fds:
                os.set_inheritable(fd, False)
                undo.callback(os.close, fd)
            with connection.makefile("rb") as reply:
                status = int(reply.readline().split()[1])
                headers = http.client.parse_headers(reply)
                if "Content-Length" not in headers:  # A long error comes as one chunk.
                    headers["Content-Length"] = str(int(reply.readline(), 16))
                answer = json.loads(reply.read(int(headers["Content-Length"])))
        except (OSError, IndexError, ValueError) as error:
            raise StokeError(
                f"no daemon answers at {path} ({error}); start `stoke serve`, or pass its socket"
            ) from error
        if status != 200:
            raise StokeError(answer["error"], status)
        undo.pop_all()
    return connection, answer, fds[0] if fds else -1


def describe(model: str) -> dict[str, Any]:
    """Asks the daemon which model and revision a name means now. A volume's socket does not answer this."""
    path = default_socket()
    query = urllib.parse.urlencode({"model": model})
    head = f"GET /v1/files?{query} HTTP/1.1\r\nHost: stoke\r\n{_authorization()}\r\n"
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_DESCRIBE_SECONDS)
            connection.connect(path)
            connection.sendall(head.encode())
            with http.client.HTTPResponse(connection) as reply:
                reply.begin()
                answer: dict[str, Any] = json.load(reply)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise StokeError(f"no daemon answers at {path} ({error}); start `stoke serve`, or set STOKE_SOCKET") from error
    if reply.status != HTTPStatus.OK:
        raise StokeError(answer["error"], reply.status)
    return answer


class Lease:
    """Keeps an arena from eviction until `close`, or the end of the process."""

    def __init__(self, path: str | None, route: str, request: dict[str, Any]) -> None:
        self._request = request
        self._closed = threading.Event()
        self._pid = os.getpid()
        places = _places(os.fspath(request["model"]), path)
        for place in places:
            self._path, model = place
            try:
                self._connection, self.arena, self.fd = _call(self._path, route, request | {"model": model})
                return
            except StokeError as error:
                if error.status != HTTPStatus.FORBIDDEN or place is places[-1]:  # Another volume may have it.
                    raise

    def commit(self) -> None:
        self._connection.sendall(b"commit\n")
        with self._connection.makefile("rb") as reply:
            answer = json.loads(reply.readline() or '{"error": "the daemon stopped before the commit; publish again"}')
        if "error" in answer:
            raise StokeError(answer["error"])

    def keep(self) -> None:
        """Take the lease again whenever the daemon restarts."""
        threading.Thread(target=self._watch, name="stoke-lease", daemon=True).start()

    def _watch(self) -> None:
        # The memory outlives the daemon, but a new one cannot trust it for others.
        # So this process declares what it holds.
        again = {key: value for key, value in self._request.items() if key != "tensors"}
        again.update(model="{model}@{revision}".format(**self.arena), bytes=self.arena["bytes"])
        while True:
            with contextlib.suppress(OSError):
                self._connection.recv(1)
            if self._closed.wait(0.25):
                return
            self._connection.close()
            with contextlib.suppress(StokeError):
                self._connection, _, _ = _call(self._path, "/v1/declare", again)
            if self._closed.is_set():
                self._connection.close()

    def close(self) -> None:
        self._closed.set()
        if os.getpid() == self._pid:  # A forked child must not end its parent's lease.
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1
