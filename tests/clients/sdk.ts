// The TypeScript SDK against a server whose connection breaks at the word SNAP.

import assert from "node:assert/strict";
import { buffer } from "node:stream/consumers";
import { Client, FumehoodError } from "fumehood";

await using client = await Client.connect();
{
  await using sandbox = await client.create({ name: "dev", allow_hosts: [] });
  let heard = "";
  const breaks = "echo SNAP; sleep 0.3; echo é >&2; echo SNAP again; sleep 0.3; exit 3";
  const { exit_code, stdout, stderr } = await sandbox.exec(breaks, { onStdout: (text) => (heard += text) });
  assert.deepEqual([exit_code, stdout, stderr, heard], [3, "SNAP\nSNAP again\n", "é\n", stdout]);

  const abort = new AbortController();
  await assert.rejects(sandbox.exec("echo; sleep 601", { signal: abort.signal, onStdout: () => abort.abort() }), { name: "AbortError" });
  assert.equal((await sandbox.process("p2").wait()).exit_code, 137);
  const atOnce = new AbortController();
  const call = sandbox.exec("sleep 601", { signal: atOnce.signal });
  atOnce.abort();
  await assert.rejects(call, { name: "AbortError" });
  assert.equal((await sandbox.process("p3").wait()).exit_code, 137);

  const changes = await sandbox.watch();
  await sandbox.upload("folder");
  for await (const { path } of changes) if (path === "inner/a.txt") break;
  await sandbox.upload("folder/inner/a.txt");
  await sandbox.writeFile("bytes", Uint8Array.of(255, 0));
  assert.deepEqual([await client.get("dev").readFile("a.txt"), [...(await sandbox.readBytes("bytes"))]], ["uploaded", [255, 0]]);
  assert.ok((await buffer(await sandbox.download("inner", { archive: true }))).includes("./a.txt"));

  const process = await sandbox.start("rev");
  await process.write("abc\n");
  await process.write(null);
  assert.equal((await process.wait()).stdout, "cba\n");
  assert.equal((await client.list()).sandboxes[0].name, "dev");
}
await assert.rejects(client.get("dev").exec("true"), (error) => error instanceof FumehoodError && error.code === "not_found");
console.log("ok");
