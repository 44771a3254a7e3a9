"""Drives Fumehood with the official MCP client, on the `idna` source package in the working folder.

Usage: story.py FUMEHOOD MODE, where MODE is the client's `mode`.
"""

import asyncio
import os
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters, types

TESTS = "python3 -m unittest tests.test_idna tests.test_idna_codec tests.test_intranges"


async def roots(_context):
    return types.ListRootsResult(roots=[types.Root(uri=Path.cwd().as_uri())])


async def main(fumehood, mode):
    # Started in /, as Claude Desktop does, so the project can only come from the roots.
    server = StdioServerParameters(command=fumehood, args=["mcp"], env=dict(os.environ), cwd="/")
    async with Client(server, mode=mode, list_roots_callback=roots) as client:
        # The client checks each result against the output schema that it gets here.
        await client.list_tools()

        async def call(tool, **arguments):
            result = await client.call_tool(tool, arguments)
            assert not result.is_error, result.content
            return result.structured_content

        async def tests(sandbox):
            result = await call("exec", sandbox_id=sandbox, command=TESTS)
            return result["exit_code"], result["stderr"].splitlines()[-1].split()[0]

        first = (await call("create", workspace="."))["sandbox_id"]
        assert await tests(first) == (0, "OK")
        snapshot = (await call("snapshot", sandbox_id=first))["snapshot_id"]

        source = (await call("read_file", sandbox_id=first, path="idna/core.py"))["content"]
        await call("write_file", sandbox_id=first, path="idna/core.py", content=source.replace("xn--", "xx--"))
        assert await tests(first) == (1, "FAILED")

        second = (await call("create", from_snapshot=snapshot))["sandbox_id"]
        assert await tests(second) == (0, "OK")

        started = await call("exec", sandbox_id=second, command="sleep 300", background=True)
        assert (await call("process", sandbox_id=second, action="list"))["processes"][-1]["running"]
        stopped = await call("process", sandbox_id=second, action="signal", process_id=started["process_id"])
        assert stopped["exit_code"] == 143
        assert len((await call("list"))["sandboxes"]) == 2

        assert [file["path"] for file in (await call("changes", sandbox_id=first))["files"]] == ["idna/core.py"]
        kept = (await call("destroy", sandbox_id=first))["snapshot_id"]
        await call("destroy", snapshot_id=kept)
        await call("destroy", sandbox_id=second)
        await call("destroy", snapshot_id=snapshot)
        listing = await call("list")
        assert listing["sandboxes"] == listing["snapshots"] == []


asyncio.run(main(*sys.argv[1:]))
