export { Client, type ClientOptions, withSandbox } from "./client.js";
export { type Listeners, Process, type Signal } from "./process.js";
export { Sandbox } from "./sandbox.js";
export { FumehoodError } from "./transport.js";
export type * from "./types.js";
