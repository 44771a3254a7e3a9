"""A coding task of fifty steps with the official MCP client, and then a push, which is its only question.

Usage: task.py FUMEHOOD MODE URL BARE, in a repository of the `idna` source package. URL leads to BARE.
"""

import asyncio
import os
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters, types

TESTS = "python3 -m unittest tests.test_intranges tests.test_added"
CASE = """
    def test_{n}(self):
        self.assertEqual(idna.decode(idna.encode("bücher{n}.example")), "bücher{n}.example")
"""
SOURCE = """def added_{n}() -> int:
    return {n}


def uts46_remap("""


async def main(fumehood, mode, url, bare):
    questions, steps = [], []

    async def approve(_context, params):
        received = [path.name for path in Path(bare, "objects").rglob("*") if path.is_file()]
        questions.append((params.message, received))
        return types.ElicitResult(action="accept", content={"approve": "once"})

    server = StdioServerParameters(command=fumehood, args=["mcp"], env=dict(os.environ))
    async with Client(server, mode=mode, elicitation_callback=approve) as client:
        sandbox = (await client.call_tool("create", {"workspace": "."})).structured_content["sandbox_id"]

        async def step(tool, **arguments):
            result = await client.call_tool(tool, {"sandbox_id": sandbox, **arguments})
            assert not result.is_error and result.structured_content.get("exit_code", 0) == 0, result.content
            steps.append(tool)

        await step("exec", command=f"git switch -c topic && git ls-remote {url}")
        await step("write_file", path="tests/test_added.py", content="import unittest, idna\nclass T(unittest.TestCase):")
        for n in range(12):
            if n % 2:
                await step("edit_file", path="idna/core.py", old_text="def uts46_remap(", new_text=SOURCE.format(n=n))
            else:
                await step("read_file", path="idna/core.py", offset=n * 30, limit=30)
            await step("write_file", path="tests/test_added.py", content=CASE.format(n=n), append=True)
            await step("exec", command=TESTS)
            await step("exec", command=f"git add idna/core.py tests/test_added.py && git commit -qm 'Test case {n}'")
        assert (len(steps), questions) == (50, [])

        await step("exec", command=f"git push {url} topic")
        [(message, received)] = questions
        assert "refs/heads/topic" in message and received == [], questions
        await step("destroy")


asyncio.run(main(*sys.argv[1:]))
