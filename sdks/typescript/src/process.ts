import { setTimeout as sleep } from "node:timers/promises";
import { Disconnected, type Request, TRIES, type Transport } from "./transport.js";
import type { CommandResult, OutputChunk } from "./types.js";

/** Characters of each output that a result holds. */
const MAX_KEPT = 16 << 20;

export type Signal = "TERM" | "KILL" | "INT" | "HUP" | "QUIT" | "USR1" | "USR2" | "STOP" | "CONT";

export interface Listeners {
  /** If it returns a promise, the command waits for that. */
  onStdout?: (text: string) => unknown;
  onStderr?: (text: string) => unknown;
  signal?: AbortSignal;
}

export class Process {
  constructor(private readonly transport: Transport, private readonly sandbox: string, public id: string) {}

  /** @internal */
  static async run(transport: Transport, sandbox: string, body: object, { signal, ...listeners }: Listeners): Promise<CommandResult> {
    signal?.throwIfAborted();
    const [process, late] = [new Process(transport, sandbox, ""), new AbortController()];
    // Without the command's id nothing could kill it, so an abort waits up to two seconds for that.
    const abort = async () => {
      for (let waits = 0; !process.id && waits < 200; waits++) await sleep(10);
      late.abort(signal?.reason);
    };
    signal?.addEventListener("abort", abort);
    try {
      return await process.gather({ ...listeners, signal: late.signal }, { method: "POST", path: `${sandbox}/exec/stream`, body });
    } catch (error) {
      if (process.id) await process.signal("KILL").catch(() => {});
      throw error;
    } finally {
      signal?.removeEventListener("abort", abort);
    }
  }

  /** Follows its output from the start, until it ends. */
  wait(listeners: Listeners = {}): Promise<CommandResult> {
    return this.gather(listeners);
  }

  /** Gives it input. `null` ends that. */
  write(input: string | null): Promise<void> {
    return this.act({ action: "write", input });
  }

  signal(signal: Signal = "TERM"): Promise<void> {
    return this.act({ action: "signal", signal });
  }

  private async act(action: object): Promise<void> {
    await this.transport.call({ method: "POST", path: `${this.sandbox}/process`, body: { ...action, process_id: this.id, wait_seconds: 0 } });
  }

  /** A stream that breaks off is taken up where it was. */
  private async gather({ onStdout, onStderr, signal }: Listeners, start?: Request): Promise<CommandResult> {
    const kept = { stdout: "", stderr: "", truncated: false };
    for (let lastId = "", failures = 0; ; start = undefined) {
      const path = `${this.sandbox}/processes/${encodeURIComponent(this.id)}/output`;
      const request = start ?? { method: "GET", path, headers: { "last-event-id": lastId } };
      try {
        for await (const { name, id, data } of this.transport.events({ ...request, signal })) {
          [lastId, failures] = [id ?? lastId, 0];
          if (name === "started") this.id = (data as CommandResult).process_id;
          if (name === "exit") return { ...(data as CommandResult), ...kept };
          if (name === "stdout" || name === "stderr") {
            const [{ text, skipped }, room] = [data as OutputChunk, MAX_KEPT - kept[name].length];
            kept.truncated ||= skipped !== undefined || text.length > room;
            kept[name] += text.slice(0, room);
            await (name === "stdout" ? onStdout : onStderr)?.(text);
          }
        }
        throw new Disconnected("the stream ended early");
      } catch (error) {
        if (!(error instanceof Disconnected) || !this.id || failures === TRIES) throw error;
      }
      await sleep(50 * 2 ** failures++, undefined, { signal });
    }
  }
}
