"""Generated from aio.py, by `UPDATE_GENERATED=1 cargo test --test generated`."""

from __future__ import annotations

import base64
import dataclasses
import os
import secrets
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from operator import call
from pathlib import Path
from time import sleep
from typing import IO, Any, Literal, Self, Unpack
from urllib.parse import quote

import httpx2

from . import types
from ._wire import (
    Event,
    EventParser,
    FumehoodError,
    Kept,
    PrivateServer,
    decode,
    open_upload,
    refusal,
)

__all__ = ["Client", "FumehoodError", "Process", "Sandbox", "sandbox"]

_TRIES = 8
_CHUNK = 1 << 20
Listener = Callable[[str], object]


class _Disconnected(FumehoodError):
    def __init__(self, cause: object) -> None:
        super().__init__("unavailable", f"the connection to the server failed: {cause}")


@contextmanager
def sandbox(**options: Unpack[types.CreateOptions]) -> Iterator[Sandbox]:
    """A sandbox for the length of a block, with a client of its own."""
    with Client() as client:
        created = client.create(**options)
        with created:
            yield created


class Client:
    """The server at `url` or FUMEHOOD_URL. With neither, the Fumehood on this machine."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        url = url or os.environ.get("FUMEHOOD_URL")
        self._server = None
        if not url:
            self._server = PrivateServer()
            url, token = self._server.url, self._server.token
        token = token or os.environ.get("FUMEHOOD_TOKEN")
        if not token:
            raise FumehoodError("invalid_argument", "a server needs a token. Pass one, or set FUMEHOOD_TOKEN")
        self._http = httpx2.Client(
            base_url=url.rstrip("/") + "/v1",
            headers={"authorization": f"Bearer {token.strip()}"},
            timeout=httpx2.Timeout(None, connect=10),
            limits=httpx2.Limits(max_connections=None),
            trust_env=self._server is None,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """On this machine that ends its sandboxes, unless they are persistent."""
        self._http.close()
        if self._server:
            self._server.stop()
            self._server = None

    def create(self, **options: Unpack[types.CreateOptions]) -> Sandbox:
        headers, failures = {"idempotency-key": secrets.token_hex(16)}, 0
        while True:
            try:
                created = decode(types.Created, self._call("POST", "/sandboxes", options, headers))
                return Sandbox(self, created.sandbox_id, created, is_kept=options.get("persistent", False))
            except _Disconnected:
                if (failures := failures + 1) == 3:
                    raise
                sleep(0.5)

    def get(self, sandbox_id: str) -> Sandbox:
        """One that exists, by its id or name. No block destroys it."""
        return Sandbox(self, sandbox_id, None, is_kept=True)

    def list(self) -> types.Listing:
        return decode(types.Listing, self._call("GET", "/sandboxes"))

    def destroy_snapshot(self, snapshot_id: str) -> None:
        self._call("DELETE", f"/snapshots/{quote(snapshot_id, safe='')}")

    @contextmanager
    def _open(self, method: str, path: str, file: IO[bytes] | None = None, **parts: Any) -> Iterator[httpx2.Response]:
        """It sends the request again for as long as the server says that it has not looked at it."""
        try:
            for tries_left in reversed(range(_TRIES)):
                content = _chunks(file) if file else None
                with self._http.stream(method, path, content=content, **parts) as response:
                    if response.is_success:
                        yield response
                        return
                    body = response.read()
                    if not tries_left or "retry-after" not in response.headers:
                        raise refusal(response.status_code, body)
                sleep(1)
        except httpx2.TransportError as error:
            raise _Disconnected(error) from error

    def _call(self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None, **parts: Any) -> Any:
        with self._open(method, path, json=body, headers=headers, **parts) as response:
            response.read()
            return response.json()

    def _events(self, method: str, path: str, **parts: Any) -> Generator[Event]:
        parser = EventParser()
        with self._open(method, path, **parts) as response:
            for chunk in response.iter_bytes():
                for event in parser.feed(chunk):
                    if event.name == "error":
                        raise FumehoodError(event.data["code"], event.data["message"])
                    yield event


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    while chunk := call(file.read, _CHUNK):
        yield chunk


def _changes(events: Iterator[Event]) -> Iterator[types.FileChange]:
    for event in events:
        if event.name == "change":
            yield decode(types.FileChange, event.data)
        elif event.name == "end":
            return
    raise _Disconnected("the stream ended early")


class Sandbox:
    """As a context manager it is destroyed at the block's end, unless it is persistent."""

    def __init__(self, client: Client, sandbox_id: str, created: types.Created | None, is_kept: bool) -> None:
        self.id = sandbox_id
        self.created = created
        """Its isolation, limits and warnings, if this client made it."""
        self._client = client
        self._path = f"/sandboxes/{quote(sandbox_id, safe='')}"
        self._is_kept = is_kept

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if not self._is_kept:
                self.destroy()
        except FumehoodError as error:
            if error.code != "not_found":
                raise

    def exec(
        self,
        command: str,
        *,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        **options: Unpack[types.ExecOptions],
    ) -> types.CommandResult:
        """Runs a shell line to its end. If this call is interrupted, the command is killed."""
        process = Process(self, "")
        try:
            outcome = process._gather({"command": command, **options}, on_stdout, on_stderr)
            return outcome
        except BaseException:
            with suppress(FumehoodError):
                if process.id:
                    process.signal("KILL")
            raise

    def start(self, command: str, **options: Unpack[types.ExecOptions]) -> Process:
        """Starts a shell line, and does not wait."""
        return Process(self, (self._post("exec", command=command, background=True, **options))["process_id"])

    def process(self, process_id: str) -> Process:
        """One that was started earlier, by any client."""
        return Process(self, process_id)

    def run_code(self, code: str, **options: Unpack[types.RunCodeOptions]) -> types.CodeResult:
        """As in a notebook: variables last from one call to the next."""
        return decode(types.CodeResult, self._post("run_code", code=code, **options))

    def read_bytes(self, path: str) -> bytes:
        with self._client._open("GET", f"{self._path}/file", params={"path": path}) as response:
            return response.read()

    def read_file(self, path: str) -> str:
        return (self.read_bytes(path)).decode()

    def write_file(self, path: str, content: str | bytes) -> types.FileWritten:
        """For up to 12 MiB. `upload` takes any size."""
        encoded = base64.b64encode(content.encode() if isinstance(content, str) else content).decode()
        return decode(types.FileWritten, self._post("write_file", path=path, content=encoded, encoding="base64"))

    def upload(self, source: str | os.PathLike[str], path: str | None = None) -> types.Uploaded:
        """Sends a file, or all that is in a folder. By default it goes into /workspace."""
        source = Path(source)
        route, usual = ("archive", ".") if source.is_dir() else ("file", f"./{source.name}")
        with call(open_upload, source) as file:
            result = self._client._call("PUT", f"{self._path}/{route}", file=file, params={"path": path or usual})
        return decode(types.Uploaded, result)

    def download(self, path: str, file: IO[bytes], *, archive: bool = False) -> None:
        """Writes a file's content to `file`, or with `archive` a folder's as a tar archive."""
        route = "archive" if archive else "file"
        with self._client._open("GET", f"{self._path}/{route}", params={"path": path}) as response:
            for chunk in response.iter_bytes(_CHUNK):
                call(file.write, chunk)

    @contextmanager
    def watch(self, path: str = ".", *, skip: tuple[str, ...] = ()) -> Iterator[Iterator[types.FileChange]]:
        """What changes in a folder during the block. `skip` names folders not to look into."""
        params = {"path": path} | ({"skip": ",".join(skip)} if skip else {})
        with closing(self._client._events("GET", f"{self._path}/watch", params=params)) as events:
            next(events)
            yield _changes(events)

    def snapshot(self, **options: Unpack[types.SnapshotOptions]) -> types.SnapshotTaken:
        return decode(types.SnapshotTaken, self._post("snapshot", **options))

    def changes(self, **options: Unpack[types.ChangesOptions]) -> types.ChangeList:
        return decode(types.ChangeList, self._post("changes", **options))

    def apply(self, **options: Unpack[types.ApplyOptions]) -> types.Applied:
        return decode(types.Applied, self._post("apply", **options))

    def expose(self, port: int) -> str:
        """A URL on the server's loopback."""
        return str((self._post("expose", port=port))["url"])

    def destroy(self) -> types.Destroyed:
        return decode(types.Destroyed, self._client._call("DELETE", self._path))

    def _post(self, tool: str, /, **arguments: object) -> Any:
        return self._client._call("POST", f"{self._path}/{tool}", arguments)


class Process:
    def __init__(self, sandbox: Sandbox, process_id: str) -> None:
        self.id = process_id
        self._sandbox = sandbox

    def wait(self, *, on_stdout: Listener | None = None, on_stderr: Listener | None = None) -> types.CommandResult:
        """Follows its output from the start, until it ends."""
        return self._gather(None, on_stdout, on_stderr)

    def write(self, text: str | None) -> None:
        """Gives it input. `None` ends that."""
        self._sandbox._post("process", action="write", process_id=self.id, input=text, wait_seconds=0)

    def signal(self, signal: Literal["TERM", "KILL", "INT", "HUP", "QUIT", "USR1", "USR2", "STOP", "CONT"] = "TERM") -> None:
        self._sandbox._post("process", action="signal", process_id=self.id, signal=signal, wait_seconds=0)

    def _gather(self, start: object, on_stdout: Listener | None, on_stderr: Listener | None) -> types.CommandResult:
        """A stream that breaks off is taken up where it was."""
        client, path = self._sandbox._client, self._sandbox._path
        outputs = {"stdout": (Kept(), on_stdout), "stderr": (Kept(), on_stderr)}
        last_id, failures = "", 0
        while True:
            if self.id:
                events = client._events("GET", f"{path}/processes/{quote(self.id, safe='')}/output", headers={"last-event-id": last_id})
            else:
                events = client._events("POST", f"{path}/exec/stream", json=start)
            try:
                with closing(events):
                    for name, event_id, data in events:
                        last_id, failures = event_id or last_id, 0
                        if name == "started":
                            self.id = data["process_id"]
                        elif name in outputs:
                            kept, listener = outputs[name]
                            kept.add(data["text"], "skipped" in data)
                            if listener:
                                listener(data["text"])
                        elif name == "exit":
                            (stdout, _), (stderr, _) = outputs.values()
                            return dataclasses.replace(
                                decode(types.CommandResult, data),
                                stdout="".join(stdout.parts),
                                stderr="".join(stderr.parts),
                                truncated=stdout.is_cut or stderr.is_cut,
                            )
                raise _Disconnected("the stream ended early")
            except _Disconnected:
                if not self.id or failures == _TRIES:
                    raise
            sleep(0.05 * 2**failures)
            failures += 1
