import { type ChildProcess, spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import type { Socket } from "node:net";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { packagedProgram } from "./program.js";
import { Sandbox } from "./sandbox.js";
import { Disconnected, FumehoodError, Transport } from "./transport.js";
import type { CreateOptions, Created, Listing } from "./types.js";

export interface ClientOptions {
  /** Default: FUMEHOOD_URL. With neither, the Fumehood on this machine is used. */
  url?: string;
  /** Default: FUMEHOOD_TOKEN. */
  token?: string;
}

/** A sandbox for as long as `work` takes, with a client of its own. */
export async function withSandbox<T>(work: (sandbox: Sandbox) => Promise<T>, options: CreateOptions = {}): Promise<T> {
  await using client = await Client.connect();
  await using sandbox = await client.create(options);
  return await work(sandbox);
}

export class Client implements AsyncDisposable {
  private constructor(private readonly transport: Transport, private readonly server?: ChildProcess) {}

  static async connect({ url = process.env.FUMEHOOD_URL, token = process.env.FUMEHOOD_TOKEN }: ClientOptions = {}): Promise<Client> {
    if (!url) return new Client(...(await startPrivateServer()));
    if (!token) throw new FumehoodError("invalid_argument", "a server needs a token. Pass one, or set FUMEHOOD_TOKEN");
    return new Client(new Transport(url, token.trim()));
  }

  async create(options: CreateOptions = {}): Promise<Sandbox> {
    const request = { method: "POST", path: "/sandboxes", body: options, headers: { "idempotency-key": randomUUID() } };
    for (let tries = 1; ; tries++) {
      try {
        const created = await this.transport.call<Created>(request);
        return new Sandbox(this.transport, created.sandbox_id, options.persistent ?? false, created);
      } catch (error) {
        if (!(error instanceof Disconnected) || tries === 3) throw error;
        await sleep(500);
      }
    }
  }

  /** One that exists, by its id or name. No scope destroys it. */
  get(sandboxId: string): Sandbox {
    return new Sandbox(this.transport, sandboxId, true);
  }

  list(): Promise<Listing> {
    return this.transport.call({ method: "GET", path: "/sandboxes" });
  }

  async destroySnapshot(snapshotId: string): Promise<void> {
    await this.transport.call({ method: "DELETE", path: `/snapshots/${encodeURIComponent(snapshotId)}` });
  }

  /** On this machine that ends its sandboxes, unless they are persistent. */
  close(): void {
    this.server?.stdin?.end();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.close();
  }
}

/** `fumehood serve --private` finds or starts the daemon, and ends when this program does. */
function startPrivateServer(): Promise<[Transport, ChildProcess]> {
  const program = process.env.FUMEHOOD_BINARY || packagedProgram() || "fumehood";
  const server = spawn(program, ["serve", "--private"], { stdio: ["pipe", "pipe", "inherit"] });
  return new Promise((resolve, reject) => {
    const fail = (cause: string) => reject(new FumehoodError("unavailable", cause));
    server.on("error", (error) => fail(`cannot start ${program}: ${error.message}. Install Fumehood, or set FUMEHOOD_BINARY or FUMEHOOD_URL`));
    server.on("exit", () => fail(`${program} did not start, and has said why on stderr`));
    createInterface(server.stdout).once("line", (line) => {
      const { url, token } = JSON.parse(line) as { url: string; token: string };
      // None of these may keep the program from ending.
      for (const handle of [server, server.stdin as Socket, server.stdout as Socket]) handle.unref();
      resolve([new Transport(url, token), server]);
    });
  });
}
