"""Runs each request that comes on standard input, a socket, and answers there. Each is one line of JSON."""

from __future__ import annotations

import ast
import base64
import io
import json
import linecache
import os
import signal
import sys
import traceback
import types
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

PYPLOT = "matplotlib.pyplot"
MAX_TEXT = 20_000
MAX_IMAGES = 8
MAX_IMAGE_BYTES = 3_750_000
TOP_LEVEL_AWAIT = getattr(ast, "PyCF_ALLOW_TOP_LEVEL_AWAIT", 0)
IS_COROUTINE = 0x80


class Notebook:
    def __init__(self) -> None:
        self.module = types.ModuleType("__main__")
        self.images: list[str] = []
        self.cells = 0
        self.is_running = False
        self.loop: Any = None

    def find_spec(self, name: str, path: Sequence[str] | None, _target: object = None) -> ModuleSpec | None:
        """As an import hook: has `show` keep the figures, which the code may close right after."""
        spec: Any = PathFinder.find_spec(name, path) if name == PYPLOT else None
        if spec:
            load = spec.loader.exec_module

            def load_and_mend(pyplot: Any) -> None:
                load(pyplot)
                pyplot.show = lambda *_, **__: self.keep_figures()

            spec.loader.exec_module = load_and_mend
        return spec  # type: ignore[no-any-return]

    def keep_figures(self) -> None:
        pyplot = sys.modules.get(PYPLOT)
        if pyplot is None:
            return
        try:
            for number in pyplot.get_fignums():
                png = io.BytesIO()
                pyplot.figure(number).savefig(png, format="png", bbox_inches="tight")
                self.keep_image(png.getvalue())
        finally:
            pyplot.close("all")

    def keep_image(self, png: bytes) -> None:
        if len(self.images) < MAX_IMAGES and len(png) <= MAX_IMAGE_BYTES:
            self.images.append(base64.b64encode(png).decode())
        else:
            print(f"An image was left out: a result has {MAX_IMAGES}, of {MAX_IMAGE_BYTES} bytes each", file=sys.stderr)

    def interrupt(self, _signal: int, _frame: object) -> None:
        if self.is_running:
            raise KeyboardInterrupt

    def evaluate(self, tree: Any, name: str, mode: str) -> object:
        code = compile(tree, name, mode, TOP_LEVEL_AWAIT, dont_inherit=True)
        value = eval(code, vars(self.module))
        if not code.co_flags & IS_COROUTINE:
            return value
        import asyncio

        self.loop = self.loop or asyncio.new_event_loop()
        task = self.loop.create_task(value)
        try:
            return self.loop.run_until_complete(task)
        finally:
            task.cancel()

    def run(self, source: str) -> str | None:
        self.cells += 1
        name = f"<cell {self.cells}>"
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        tree: Any = compile(source, name, "exec", ast.PyCF_ONLY_AST | TOP_LEVEL_AWAIT, dont_inherit=True)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        try:
            self.evaluate(tree, name, "exec")
            value: Any = self.evaluate(ast.Expression(last.value), name, "eval") if last else None
        finally:
            self.keep_figures()
        if value is None:
            return None
        vars(self.module)["_"] = value
        if hasattr(type(value), "_repr_png_") and isinstance(png := value._repr_png_(), bytes):
            self.keep_image(png)
        return repr(value)

    def answer(self, request: dict[str, Any]) -> dict[str, object]:
        answer: dict[str, object] = {"id": request["id"]}
        try:
            try:
                self.is_running = True
                result = self.run(request["code"])
            finally:
                self.is_running = False
            answer["result"] = result and abridged(result)
        except BaseException as error:  # noqa: BLE001 - not even an exit ends the interpreter
            answer["error"] = abridged(account_of(error))
        answer["images"], self.images = self.images, []
        return answer


def account_of(error: BaseException) -> str:
    """Its traceback from the first cell on, without this file's frames."""
    report = traceback.TracebackException.from_exception(error)
    first = next((place for place, frame in enumerate(report.stack) if frame.filename.startswith("<cell")), None)
    frames = [] if first is None else report.stack[first:]
    report.stack[:] = [frame for frame in frames if frame.filename != account_of.__code__.co_filename]
    return "".join(report.format()).rstrip()


def abridged(text: str) -> str:
    if len(text) > MAX_TEXT:
        text = f"{text[: MAX_TEXT // 2]}\n[… {len(text) - MAX_TEXT} characters left out …]\n{text[-MAX_TEXT // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def main() -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(0), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    notebook, pid, driver = Notebook(), os.getpid(), sys.modules["__main__"]
    sys.modules.update(__main__=notebook.module, _fumehood=driver)
    sys.meta_path.insert(0, notebook)
    for line in requests:
        try:
            request = json.loads(line)
        except ValueError:
            continue  # The gap between two requests, or the start of one that was called off.
        signal.signal(signal.SIGINT, notebook.interrupt)
        answer = notebook.answer(request)
        if os.getpid() != pid:
            os._exit(0)  # The code has forked, and only its parent answers.
        answers.write(f"\n{json.dumps(answer)}\n".encode())
        answers.flush()


main()
