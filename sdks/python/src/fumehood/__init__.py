"""Sandboxes for agents and programs. `fumehood.aio` has the same for asyncio."""

from ._plain import Client, Process, Sandbox, sandbox
from ._wire import FumehoodError

__all__ = ["Client", "FumehoodError", "Process", "Sandbox", "sandbox"]
