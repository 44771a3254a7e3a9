// Runs each request that comes on standard input, a socket, and answers there. Each is one line of JSON.
//
// The inspector evaluates as a browser's console does, so a cell may await, and may declare a name again.
/* global process, console */
(() => {
  const MAX_TEXT = 20000;
  const { inspect } = require("util");
  const link = new (require("net").Socket)({ fd: 0 });
  const session = new (require("inspector").Session)();
  const { Script, createContext } = require("vm");
  const underInterrupt = new Script("work()");
  const watch = createContext({});
  let cells = 0;
  let running = null;

  const post = (method, parameters) =>
    new Promise((resolve, reject) =>
      session.post(method, parameters, (error, result) => (error ? reject(new Error(error.message)) : resolve(result))),
    );

  // From the inspector's handle to the value itself.
  async function unwrap({ objectId, value, unserializableValue }) {
    const key = Symbol.for("fumehood");
    const global = await post("Runtime.evaluate", { expression: "globalThis", objectGroup: "cell" });
    await post("Runtime.callFunctionOn", {
      objectId: global.result.objectId,
      functionDeclaration: "function (value) { this[Symbol.for('fumehood')] = value }",
      arguments: [{ objectId, value, unserializableValue }],
    });
    const found = globalThis[key];
    delete globalThis[key];
    return [found];
  }

  function abridged(text) {
    const gap = `\n[… ${text.length - MAX_TEXT} characters left out …]\n`;
    const kept = text.length > MAX_TEXT ? text.slice(0, MAX_TEXT / 2) + gap + text.slice(-MAX_TEXT / 2) : text;
    return require("buffer").Buffer.from(kept).toString();
  }

  // Its stack down to the last frame in a cell.
  function accountOf(error) {
    const lines = inspect(error).split("\n");
    const last = lines.map((line) => /^ +at .*cell-\d+:/.test(line)).lastIndexOf(true);
    const tidy = (line, place) => (place > last && /^ +at /.test(line) ? (line.endsWith("{") ? ["{"] : []) : [line]);
    return lines.flatMap(tidy).join("\n");
  }

  function parses(code) {
    try {
      return Boolean(new Script(`async () => {${code}\n}`));
    } catch {
      return false;
    }
  }

  // The inspector cannot import, so each `import()` becomes a call of this file's. The parser tells which are
  // real: there a stray token does not fit, as it would in a string, and another expression does.
  function withImports(code) {
    return code.replace(/(?<![\w$])import(?=\s*\()/g, (word, place) => {
      const fits = (text) => parses(code.slice(0, place) + text + code.slice(place + word.length));
      return !fits("#") && fits("this.f") && !/\.\s*$/.test(code.slice(0, place)) ? "import$" : word;
    });
  }

  async function evaluate(code) {
    const expression = `${withImports(code)}\n//# sourceURL=cell-${++cells}`;
    // Only this stops a loop that never yields.
    watch.work = () => post("Runtime.evaluate", { expression, replMode: true, awaitPromise: true, objectGroup: "cell" });
    const { result, exceptionDetails } = await underInterrupt.runInContext(watch, { breakOnSigint: true });
    const [value] = await unwrap(exceptionDetails?.exception ?? result);
    await post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
    if (exceptionDetails) throw value;
    const settled = await value;
    return settled === undefined ? null : abridged(inspect(settled, { depth: 4 }));
  }

  function answer(id, outcome) {
    if (running !== id) return;
    running = null;
    link.write(`\n${JSON.stringify({ id, ...outcome })}\n`);
  }

  function take(line) {
    let request;
    try {
      request = JSON.parse(line);
    } catch {
      return; // The gap between two requests, or the start of one that was called off.
    }
    running = request.id;
    evaluate(request.code).then(
      (result) => answer(request.id, { result }),
      (error) => answer(request.id, { error: abridged(accountOf(error)) }),
    );
  }

  Object.defineProperty(globalThis, "import$", { value: (name, options) => import(name, options) });
  session.connect();
  process.on("SIGINT", () => running !== null && answer(running, { error: "Error: it was interrupted while it waited" }));
  process.on("uncaughtException", (error) => console.error("Uncaught", accountOf(error)));
  require("readline").createInterface({ input: link }).on("line", take).on("close", () => process.exit());
})();
