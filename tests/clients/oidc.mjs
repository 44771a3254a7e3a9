// A certified OpenID provider on loopback, a Fumehood that trusts it, and the official MCP client between them.
//
// Usage: oidc.mjs FUMEHOOD

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import http from "node:http";
import process from "node:process";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { ClientCredentialsProvider } from "@modelcontextprotocol/sdk/client/auth-extensions.js";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { SignJWT, UnsecuredJWT, exportJWK, generateKeyPair } from "jose";
import Provider from "oidc-provider";

const { fetch, URL, TextEncoder } = globalThis;

async function listen(server) {
  await once(server.listen(0, "127.0.0.1"), "listening");
  return `127.0.0.1:${server.address().port}`;
}

async function key(kid, alg) {
  const { privateKey } = await generateKeyPair(alg, { extractable: true });
  return { kid, alg, privateKey, jwk: { ...(await exportJWK(privateKey)), kid, alg } };
}

let handle;
const [spare, front] = [http.createServer(), http.createServer((request, response) => handle(request, response))];
const [address, issuer] = [await listen(spare), `http://${await listen(front)}`];
const audience = `http://${address}/mcp`;
spare.close();

function publish(...keys) {
  const getResourceServerInfo = (_, resource) => ({ audience: resource, scope: "sandboxes", accessTokenFormat: "jwt" });
  handle = new Provider(issuer, {
    jwks: { keys: keys.map(({ jwk }) => jwk) },
    scopes: ["sandboxes"],
    clients: [{ client_id: "ci", client_secret: "secret", grant_types: ["client_credentials"], response_types: [], redirect_uris: [] }],
    features: { clientCredentials: { enabled: true }, resourceIndicators: { enabled: true, getResourceServerInfo } },
  }).callback();
}

const [first, second] = [await key("first", "RS256"), await key("second", "ES256")];
publish(first);
const flags = [`--listen=${address}`, `--oidc-issuer=${issuer}`, `--oidc-audience=${audience}`, "--oidc-scope=sandboxes", "--oidc-approvers=leads"];
const server = spawn(process.argv[2], ["serve", "--json", ...flags], { stdio: ["ignore", "pipe", "inherit"] });
process.on("exit", () => server.kill("SIGKILL"));
await once(createInterface(server.stdout), "line");

// It is told only the URL, and finds the issuer from the 401.
const client = new Client({ name: "test", version: "1" });
const authProvider = new ClientCredentialsProvider({ clientId: "ci", clientSecret: "secret", scope: "sandboxes" });
await client.connect(new StreamableHTTPClientTransport(new URL(audience), { authProvider }));
assert.match((await client.callTool({ name: "create", arguments: {} })).structuredContent.sandbox_id, /^sb_/);
await client.close();

const now = Math.floor(Date.now() / 1000);
const usual = { iss: issuer, aud: audience, sub: "a/b", scope: "openid sandboxes", exp: now + 600 };
const sign = (claims, { kid, alg, privateKey } = first) => new SignJWT({ ...usual, ...claims }).setProtectedHeader({ kid, alg }).sign(privateKey);
async function who(token) {
  const response = await fetch(`http://${address}/v1/whoami`, { headers: { authorization: `Bearer ${await token}` } });
  const { project, role } = await response.json();
  return response.ok ? `${project} ${role}` : response.status;
}

assert.equal(await who(sign({})), "oidc:a%2Fb agent");
assert.equal(await who(sign({ groups: ["leads"] })), "oidc:a%2Fb agent");
assert.equal(await who(sign({ groups: ["leads"], scope: "fumehood:approve" })), "oidc:a%2Fb approver");
const refused = {
  expired: sign({ exp: now - 60 }),
  endless: sign({ exp: undefined }),
  early: sign({ nbf: now + 300 }),
  "for another server": sign({ aud: "https://other.example.com" }),
  "for nobody": sign({ aud: undefined }),
  "from another issuer": sign({ iss: "https://id.example.com" }),
  nameless: sign({ sub: undefined }),
  "without the scope": sign({ scope: "openid" }),
  "self-appointed": sign({ groups: "team leads", scope: "sandboxes fumehood:approve" }),
  unsigned: new UnsecuredJWT(usual).encode(),
  forged: sign({}, await key("first", "RS256")),
  "signed with the public key": sign({}, { kid: "first", alg: "HS256", privateKey: new TextEncoder().encode(first.jwk.n) }),
  "of an unknown key": sign({}, second),
};
for (const [kind, token] of Object.entries(refused)) assert.equal(await who(token), 401, kind);

publish(second, await key("third", "RS256"));
await sleep(2100);
assert.deepEqual([await who(sign({}, second)), await who(sign({}))], ["oidc:a%2Fb agent", 401]);
process.exit(0);
