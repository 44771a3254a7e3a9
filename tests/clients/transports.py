"""The official MCP client does the same work over each transport.

Usage: transports.py FUMEHOOD URL, with the server's token in FUMEHOOD_TOKEN. The config must ask about `touch`.
"""

import asyncio
import os
import sys

from mcp import Client, StdioServerParameters, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import create_mcp_http_client, streamable_http_client


async def work(transport, mode):
    questions = []

    async def approve(_context, params):
        questions.append(params.message)
        return types.ElicitResult(action="accept", content={"approve": "once"})

    async with Client(transport, mode=mode, elicitation_callback=approve) as client:
        tools = [tool.name for tool in (await client.list_tools()).tools]
        sandbox = (await client.call_tool("create", {"workspace": "."})).structured_content["sandbox_id"]
        ran = await client.call_tool("exec", {"sandbox_id": sandbox, "command": "touch new; echo hello >new"})
        assert (ran.structured_content["exit_code"], len(questions)) == (0, 1), ran
        [diff] = (await client.read_resource(f"fumehood://sandboxes/{sandbox}/diff")).contents
        assert "+hello" in diff.text, diff
        assert not (await client.call_tool("destroy", {"sandbox_id": sandbox})).is_error
        return tools


async def main(fumehood, url):
    headers = {"Authorization": f"Bearer {os.environ['FUMEHOOD_TOKEN']}"}
    local = StdioServerParameters(command=fumehood, args=["mcp"], env=dict(os.environ))
    tools = await work(sse_client(f"{url}/sse", headers=headers), "legacy")
    for mode in ["legacy", "2026-07-28"]:
        assert await work(local, mode) == tools
        async with create_mcp_http_client(headers=headers) as http:
            assert await work(streamable_http_client(f"{url}/mcp", http_client=http), mode) == tools


asyncio.run(main(*sys.argv[1:]))
