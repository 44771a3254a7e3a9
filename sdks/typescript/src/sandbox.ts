import { spawn } from "node:child_process";
import { once } from "node:events";
import { createReadStream } from "node:fs";
import { stat } from "node:fs/promises";
import { basename } from "node:path";
import type { Readable } from "node:stream";
import { buffer } from "node:stream/consumers";
import { type Listeners, Process } from "./process.js";
import { Disconnected, FumehoodError, type Transport } from "./transport.js";
import type * as types from "./types.js";

/** With `await using` it is destroyed at the end of the scope, unless it is persistent. */
export class Sandbox implements AsyncDisposable {
  private readonly path: string;

  constructor(
    private readonly transport: Transport,
    readonly id: string,
    private readonly isKept: boolean,
    /** Its isolation, limits and warnings, if this client made it. */
    readonly created?: types.Created,
  ) {
    this.path = `/sandboxes/${encodeURIComponent(id)}`;
  }

  /** Runs a shell line to its end. If this call is aborted, the command is killed. */
  exec(command: string, { onStdout, onStderr, signal, ...options }: types.ExecOptions & Listeners = {}): Promise<types.CommandResult> {
    return Process.run(this.transport, this.path, { command, ...options }, { onStdout, onStderr, signal });
  }

  /** Starts a shell line, and does not wait. */
  async start(command: string, options: types.ExecOptions = {}): Promise<Process> {
    return this.process((await this.post<types.CommandResult>("exec", { command, ...options, background: true })).process_id);
  }

  /** One that was started earlier, by any client. */
  process(processId: string): Process {
    return new Process(this.transport, this.path, processId);
  }

  /** As in a notebook: variables last from one call to the next. */
  runCode(code: string, options: types.RunCodeOptions = {}): Promise<types.CodeResult> {
    return this.post("run_code", { code, ...options });
  }

  async readBytes(path: string): Promise<Buffer> {
    return buffer(await this.download(path));
  }

  async readFile(path: string): Promise<string> {
    return (await this.readBytes(path)).toString();
  }

  /** For up to 12 MiB. `upload` takes any size. */
  writeFile(path: string, content: string | Uint8Array): Promise<types.FileWritten> {
    return this.post("write_file", { path, content: Buffer.from(content).toString("base64"), encoding: "base64" });
  }

  /** Sends a file, or all that is in a folder, which needs `tar` here. By default it goes into /workspace. */
  async upload(source: string, path?: string): Promise<types.Uploaded> {
    const isFolder = (await stat(source)).isDirectory();
    return this.transport.call({
      method: "PUT",
      path: `${this.path}/${isFolder ? "archive" : "file"}`,
      query: { path: path ?? (isFolder ? "." : `./${basename(source)}`) },
      content: () => (isFolder ? pack(source) : createReadStream(source)),
    });
  }

  /** A file's content, or with `archive` a folder's as a tar archive. */
  download(path: string, { archive = false } = {}): Promise<Readable> {
    return this.transport.open({ method: "GET", path: `${this.path}/${archive ? "archive" : "file"}`, query: { path } });
  }

  /** What changes in a folder from now on, until the loop ends. `skip` names folders not to look into. */
  async watch(path = ".", { skip = [], signal }: { skip?: string[]; signal?: AbortSignal } = {}): Promise<AsyncIterable<types.FileChange>> {
    const query = { path, ...(skip.length > 0 && { skip: skip.join() }) };
    const events = this.transport.events({ method: "GET", path: `${this.path}/watch`, query, signal });
    await events.next();
    return (async function* () {
      for await (const { name, data } of events) {
        if (name === "end") return;
        if (name === "change") yield data as types.FileChange;
      }
      throw new Disconnected("the stream ended early");
    })();
  }

  snapshot(options: types.SnapshotOptions = {}): Promise<types.SnapshotTaken> {
    return this.post("snapshot", options);
  }

  changes(options: types.ChangesOptions = {}): Promise<types.ChangeList> {
    return this.post("changes", options);
  }

  apply(options: types.ApplyOptions = {}): Promise<types.Applied> {
    return this.post("apply", options);
  }

  /** A URL on the server's loopback. */
  async expose(port: number): Promise<string> {
    return (await this.post<{ url: string }>("expose", { port })).url;
  }

  destroy(): Promise<types.Destroyed> {
    return this.transport.call({ method: "DELETE", path: this.path });
  }

  async [Symbol.asyncDispose](): Promise<void> {
    try {
      if (!this.isKept) await this.destroy();
    } catch (error) {
      if (!(error instanceof FumehoodError && error.code === "not_found")) throw error;
    }
  }

  private post<T>(tool: string, body: object): Promise<T> {
    return this.transport.call({ method: "POST", path: `${this.path}/${tool}`, body });
  }
}

async function* pack(folder: string): AsyncGenerator<Uint8Array> {
  // Without that variable, macOS adds a file of its own beside each.
  const tar = spawn("tar", ["-cf", "-", "."], { cwd: folder, env: { ...process.env, COPYFILE_DISABLE: "1" }, stdio: ["ignore", "pipe", "inherit"] });
  const ended = once(tar, "close").then(([code]) => code, (error: Error) => error.message);
  yield* tar.stdout;
  if ((await ended) !== 0) throw new FumehoodError("invalid_argument", `tar could not pack ${folder}: ${await ended}`);
}
