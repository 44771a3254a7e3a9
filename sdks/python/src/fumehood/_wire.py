"""What both clients share: errors, results, events, archives, and the private server."""

import asyncio
import dataclasses
import functools
import importlib.metadata
import json
import os
import subprocess
import tarfile
import tempfile
import typing
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from .types import Code

T = TypeVar("T")
MAX_KEPT = 16 << 20


class FumehoodError(Exception):
    """A failed call. A command that exits with another code than 0 is a result, and not this."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def refusal(status: int, body: bytes) -> FumehoodError:
    try:
        error = json.loads(body)
        return FumehoodError(error["code"], error["message"])
    except (ValueError, KeyError, TypeError):
        return FumehoodError("unavailable", f"the server answered {status}")


async def defer_cancel(work: Awaitable[T], is_ready: Callable[[], bool]) -> T:
    """A cancellation reaches `work` once it is ready, or after two seconds."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    finally:
        try:
            for _ in range(200):
                if task.done() or is_ready():
                    break
                await asyncio.sleep(0.01)
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)


_hints = functools.cache(typing.get_type_hints)


def decode(kind: type[T], data: Any) -> T:
    """Fields that a later server adds are left out."""
    return typing.cast(T, _decode(kind, data))


def _decode(kind: Any, data: Any) -> Any:
    inner = typing.get_args(kind)
    if isinstance(data, list):
        return [_decode(inner[0], item) for item in data]
    if type(None) in inner:
        return _decode(inner[0], data)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = [(name, hint) for name, hint in _hints(kind).items() if name.rstrip("_") in data]
        return kind(**{name: _decode(hint, data[name.rstrip("_")]) for name, hint in fields})
    return data


class Event(NamedTuple):
    name: str
    id: str | None
    data: Any


class EventParser:
    """Server-sent events, from bytes that are cut anywhere."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, chunk: bytes) -> list[Event]:
        *blocks, self._rest = (self._rest + chunk).split(b"\n\n")
        lines = (block.decode().split("\n") for block in blocks)
        events = (dict(line.partition(": ")[::2] for line in block) for block in lines)
        return [Event(one["event"], one.get("id"), json.loads(one["data"])) for one in events if "event" in one]


class Kept:
    """The start of one output."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        self.is_cut = False
        self._size = 0

    def add(self, text: str, is_after_gap: bool) -> None:
        self.is_cut |= is_after_gap or self._size + len(text) > MAX_KEPT
        if self._size < MAX_KEPT:
            self.parts.append(text[: MAX_KEPT - self._size])
        self._size += len(text)


def open_upload(path: Path) -> IO[bytes]:
    """A file itself, or a tar archive of a folder."""
    if not path.is_dir():
        return path.open("rb")
    packed = tempfile.TemporaryFile()  # noqa: SIM115
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for child in sorted(path.iterdir()):
            archive.add(child, child.name)
    return packed


def _packaged_program() -> str | None:
    """The program that came in this package's wheel. Its folder need not be on the PATH."""
    installs = importlib.metadata.distributions(name="fumehood")
    paths = (Path(file.locate()) for install in installs for file in install.files or [] if file.name == "fumehood")
    return next((str(path) for path in paths if path.is_file()), None)


class PrivateServer:
    """`fumehood serve --private`, which finds or starts the daemon, and ends when this program does."""

    def __init__(self) -> None:
        program = os.environ.get("FUMEHOOD_BINARY") or _packaged_program() or "fumehood"
        try:
            self._child = subprocess.Popen([program, "serve", "--private"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        except OSError as error:
            remedy = "Install Fumehood, or set FUMEHOOD_BINARY or FUMEHOOD_URL"
            raise FumehoodError("unavailable", f"cannot start {program}: {error.strerror}. {remedy}") from error
        line = typing.cast(IO[bytes], self._child.stdout).readline()
        if not line:
            self.stop()
            raise FumehoodError("unavailable", f"{program} did not start, and has said why on stderr")
        told = json.loads(line)
        self.url: str = told["url"]
        self.token: str = told["token"]

    def stop(self) -> None:
        self._child.kill()
        self._child.communicate()
