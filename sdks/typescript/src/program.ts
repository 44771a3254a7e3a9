import { createRequire } from "node:module";

/** The optional package that has this platform's program. */
export const PLATFORM_PACKAGE = `@fumehood/${process.platform}-${process.arch}`;

/** The path of that program, if its package is installed. */
export function packagedProgram(): string | undefined {
  try {
    return createRequire(import.meta.url).resolve(`${PLATFORM_PACKAGE}/bin/fumehood`);
  } catch {
    return undefined;
  }
}
