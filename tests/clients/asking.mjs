// Answers Fumehood's questions with an official TypeScript client. The config must ask about `touch`.
//
// Usage: asking.mjs SERVER REVISION. SERVER is the program, or a URL for FUMEHOOD_TOKEN. REVISION is 2025 or 2026.

import assert from "node:assert/strict";
import process from "node:process";
import { URL } from "node:url";

const [command, revision] = process.argv.slice(2);
const identity = { name: `client of ${revision}`, version: "1" };
const capabilities = { elicitation: { form: {} } };
const questions = [];

function reply({ params }) {
  questions.push(params.message);
  return params.message.includes("touch yes") ? { action: "accept", content: { approve: "once" } } : { action: "decline" };
}

function transport({ StdioClientTransport, StreamableHTTPClientTransport, SSEClientTransport }) {
  if (!command.startsWith("http")) return new StdioClientTransport({ command, args: ["mcp"], env: process.env });
  const Transport = command.endsWith("/sse") ? SSEClientTransport : StreamableHTTPClientTransport;
  return new Transport(new URL(command), { requestInit: { headers: { Authorization: `Bearer ${process.env.FUMEHOOD_TOKEN}` } } });
}

async function connect() {
  if (revision === "2025") {
    const { Client } = await import("@modelcontextprotocol/sdk/client/index.js");
    const modules = ["stdio", "streamableHttp", "sse"].map((name) => import(`@modelcontextprotocol/sdk/client/${name}.js`));
    const { ElicitRequestSchema } = await import("@modelcontextprotocol/sdk/types.js");
    const client = new Client(identity, { capabilities });
    client.setRequestHandler(ElicitRequestSchema, reply);
    await client.connect(transport(Object.assign({}, ...(await Promise.all(modules)))));
    return client;
  }
  const { Client, ...remote } = await import("@modelcontextprotocol/client");
  const local = await import("@modelcontextprotocol/client/stdio");
  const client = new Client(identity, { capabilities, versionNegotiation: { mode: "auto" } });
  client.setRequestHandler("elicitation/create", reply);
  await client.connect(transport({ ...remote, ...local }));
  assert.equal(client.getNegotiatedProtocolVersion(), "2026-07-28");
  return client;
}

const client = await connect();
await client.listTools();
const { sandbox_id } = (await client.callTool({ name: "create", arguments: {} })).structuredContent;
const exec = (command) => client.callTool({ name: "exec", arguments: { sandbox_id, command } });

assert.equal((await exec("touch yes")).structuredContent.exit_code, 0);
assert.match((await exec("touch no")).content[0].text, /^denied: /);
assert.equal((await exec("ls")).structuredContent.stdout, "yes\n");
assert.equal(questions.length, 2);
await client.close();
