#!/usr/bin/env node
// The `fumehood` command of the npm package. It runs this platform's program, and ends as that does.

import { spawn } from "node:child_process";
import { constants } from "node:os";
import { isatty } from "node:tty";
import { PLATFORM_PACKAGE, packagedProgram } from "./program.js";

const program = packagedProgram();
if (!program) {
  process.stderr.write(
    `fumehood: the package ${PLATFORM_PACKAGE} is not installed. Install again with optional dependencies. ` +
      "There are packages for Linux with glibc and for macOS, on x64 and arm64. On Windows, use WSL2\n",
  );
  process.exit(1);
}
const words = process.argv.slice(2);

// From Node 22.15 on, the program takes this process's place.
(process as { execve?: (file: string, args: string[], env: NodeJS.ProcessEnv) => never }).execve?.(program, [program, ...words], process.env);

const child = spawn(program, words, { stdio: "inherit" });
for (const signal of ["SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM"] as const) {
  // A terminal sends the keyboard's signals to the program itself.
  const isFromKeyboard = isatty(0) && (signal === "SIGINT" || signal === "SIGQUIT");
  process.on(signal, () => isFromKeyboard || child.kill(signal));
}
child.on("error", (error) => {
  process.stderr.write(`fumehood: cannot start ${program}: ${error.message}. Install the package again\n`);
  process.exit(1);
});
child.on("exit", (code, signal) => process.exit(signal ? 128 + constants.signals[signal] : code));
