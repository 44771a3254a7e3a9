// The REST API, and the token for it.

const KEY = "token";

export class Refusal extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @param {string | null} token */
export function keepToken(token) {
  if (token) sessionStorage.setItem(KEY, token);
  else sessionStorage.removeItem(KEY);
}

export function hasToken() {
  return sessionStorage.getItem(KEY) !== null;
}

/**
 * @param {string} path
 * @param {RequestInit & {headers?: Record<string, string>}} options
 */
async function send(path, options) {
  const headers = { authorization: `Bearer ${sessionStorage.getItem(KEY)}`, ...options.headers };
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const { message } = await response.json().catch(() => ({ message: `the server answered ${response.status}` }));
  throw new Refusal(response.status, message);
}

/**
 * @param {string} method
 * @param {string} path
 * @param {object} [body]
 */
export async function call(method, path, body) {
  return (await send(`/v1${path}`, { method, body: body && JSON.stringify(body) })).json();
}

/** @param {string} code From the link that `fumehood console` printed. */
export async function redeem(code) {
  keepToken((await (await send("/console/login", { method: "POST", headers: { "x-login": code } })).json()).token);
}

/**
 * Until the stream ends. The browser's own EventSource cannot send a token.
 * @param {(name: string, data: any) => void} hear
 */
export async function listen(hear) {
  const { body } = await send("/v1/events?overview=true", {});
  const reader = body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; (read = await reader?.read()) && !read.done; ) {
    const blocks = (rest + read.value).split("\n\n");
    rest = blocks.pop() ?? "";
    for (const lines of blocks.map((block) => block.split("\n"))) {
      const [name, data] = ["event: ", "data: "].map((field) => lines.find((line) => line.startsWith(field))?.slice(field.length));
      if (name && data) hear(name, JSON.parse(data));
    }
  }
}
