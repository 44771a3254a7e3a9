"""The Python SDK against a server whose connection breaks at the word SNAP."""

import asyncio
import io
import tarfile

import fumehood
from fumehood import aio

BREAKS = "echo SNAP; sleep 0.3; echo é\u2028 >&2; echo SNAP again; sleep 0.3; exit 3"

with fumehood.Client() as client:
    with client.create(name="dev", allow_hosts=[]) as sandbox:
        heard = []
        result = sandbox.exec(BREAKS, on_stdout=heard.append)
        assert (result.exit_code, result.stdout, result.stderr) == (3, "SNAP\nSNAP again\n", "é\u2028\n"), result
        assert "".join(heard) == result.stdout

        with sandbox.watch() as changes:
            sandbox.upload("folder")
            assert any(change.path == "inner/a.txt" for change in changes)
        sandbox.upload("folder/inner/a.txt")
        sandbox.write_file("bytes", b"\xff\0")
        assert (client.get("dev").read_file("a.txt"), sandbox.read_bytes("bytes")) == ("uploaded", b"\xff\0")
        sandbox.download("inner", packed := io.BytesIO(), archive=True)
        with tarfile.open(fileobj=io.BytesIO(packed.getvalue())) as archive:
            assert "./a.txt" in archive.getnames()

        process = sandbox.start("rev")
        process.write("abc\n")
        process.write(None)
        assert sandbox.process(process.id).wait().stdout == "cba\n"
        assert client.list().sandboxes[0].name == "dev"
    try:
        sandbox.exec("true")
        raise AssertionError
    except fumehood.FumehoodError as error:
        assert error.code == "not_found"


async def main():
    async with aio.sandbox() as sandbox:
        assert (await sandbox.exec(BREAKS)).stdout == "SNAP\nSNAP again\n"
        await sandbox.upload("folder")
        begun = asyncio.Event()
        call = asyncio.create_task(sandbox.exec("cat inner/a.txt; sleep 601", on_stdout=lambda _: begun.set()))
        await begun.wait()
        call.cancel()
        await asyncio.wait([call])
        assert (await sandbox.process("p3").wait()).exit_code == 137

        call = asyncio.create_task(sandbox.exec("sleep 601"))
        await asyncio.sleep(0)
        call.cancel()
        await asyncio.wait([call])
        assert call.cancelled() and (await sandbox.process("p4").wait()).exit_code == 137

        async with sandbox.watch("inner") as changes:
            await sandbox.exec("rm -r inner")
            assert [change.path async for change in changes][-1] == ""


asyncio.run(main())
print("ok")
