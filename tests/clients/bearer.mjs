// Runs a client that cannot send a token, through a proxy on loopback that adds FUMEHOOD_TOKEN and nothing else.
//
// Usage: bearer.mjs URL SCRIPT ARGUMENT... The script gets the proxy's URL as its last argument.

import { spawn } from "node:child_process";
import { once } from "node:events";
import http from "node:http";
import process from "node:process";
import { URL } from "node:url";

const [server, ...client] = process.argv.slice(2);
const { port, pathname } = new URL(server);

const proxy = http.createServer((request, response) => {
  const headers = [...request.rawHeaders, "Authorization", `Bearer ${process.env.FUMEHOOD_TOKEN}`];
  const options = { host: "127.0.0.1", port, method: request.method, path: request.url, headers, agent: false };
  const onward = http.request(options, (answer) => {
    response.writeHead(answer.statusCode, answer.rawHeaders).flushHeaders();
    answer.pipe(response);
  });
  request.pipe(onward).on("error", () => response.destroy());
  response.on("close", () => onward.destroy());
});
await once(proxy.listen(0, "127.0.0.1"), "listening");

const child = spawn(process.execPath, [...client, `http://127.0.0.1:${proxy.address().port}${pathname}`], { stdio: "inherit" });
const [code] = await once(child, "exit");
process.exit(code ?? 1);
