// Requests, errors and server-sent events. It is on node:http, since fetch gives up on a call after five minutes.

import http, { type IncomingMessage } from "node:http";
import https from "node:https";
import { json, text } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";
import { setTimeout as sleep } from "node:timers/promises";
import type { Code } from "./types.js";

export const TRIES = 8;

/** A failed call. A command that exits with another code than 0 is a result, and not this. */
export class FumehoodError extends Error {
  override name = "FumehoodError";

  constructor(readonly code: Code, cause: string) {
    super(`${code}: ${cause}`);
  }
}

export class Disconnected extends FumehoodError {
  constructor(cause: unknown) {
    super("unavailable", `the connection to the server failed: ${cause instanceof Error ? cause.message : cause}`);
  }
}

export interface Request {
  method: string;
  path: string;
  query?: Record<string, string>;
  headers?: Record<string, string>;
  body?: object;
  /** It is called again for each try. */
  content?: () => AsyncIterable<Uint8Array>;
  signal?: AbortSignal;
}

export interface Event {
  name: string;
  id?: string;
  data: unknown;
}

export class Transport {
  constructor(private readonly url: string, private readonly token: string) {}

  /** It sends the request again for as long as the server says that it has not looked at it. */
  async open(request: Request): Promise<IncomingMessage> {
    for (let tries = 1; ; tries++) {
      const response = await this.send(request);
      if (response.statusCode! < 300) return response;
      const body = await text(response).catch(() => "");
      if (tries === TRIES || !response.headers["retry-after"]) throw refusal(response.statusCode!, body);
      await sleep(1000, undefined, { signal: request.signal });
    }
  }

  async call<T>(request: Request): Promise<T> {
    const response = await this.open(request);
    return (await json(response).catch((error) => Promise.reject(new Disconnected(error)))) as T;
  }

  async *events(request: Request): AsyncGenerator<Event, void> {
    const response = (await this.open(request)).setEncoding("utf8");
    let rest = "";
    try {
      for await (const chunk of response) {
        const blocks = (rest + chunk).split("\n\n");
        rest = blocks.pop()!;
        for (const lines of blocks.map((block) => block.split("\n"))) {
          const [name, id, data] = ["event: ", "id: ", "data: "].map((field) => lines.find((line) => line.startsWith(field))?.slice(field.length));
          if (name === "error") throw refusal(200, data!);
          if (name) yield { name, id, data: JSON.parse(data!) };
        }
      }
    } catch (error) {
      request.signal?.throwIfAborted();
      throw error instanceof FumehoodError ? error : new Disconnected(error);
    }
  }

  private send({ method, path, query, headers, body, content, signal }: Request): Promise<IncomingMessage> {
    const url = new URL(`${this.url.replace(/\/+$/, "")}/v1${path}`);
    url.search = new URLSearchParams(query).toString();
    const all = { ...headers, ...(body && { "content-type": "application/json" }), authorization: `Bearer ${this.token}` };
    return new Promise((resolve, reject) => {
      const request = (url.protocol === "https:" ? https : http).request(url, { method, headers: all, signal }, resolve);
      request.on("error", (error) => reject(signal?.aborted ? signal.reason : new Disconnected(error)));
      if (content) pipeline(content(), request).catch(reject);
      else request.end(body && JSON.stringify(body));
    });
  }
}

function refusal(status: number, body: string): FumehoodError {
  try {
    const { code, message } = JSON.parse(body) as { code?: Code; message: string };
    if (code) return new FumehoodError(code, message);
  } catch {
    // It is a proxy's own page.
  }
  return new FumehoodError("unavailable", `the server answered ${status}`);
}
