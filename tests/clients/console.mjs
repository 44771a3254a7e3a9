// Debian's Chromium at the console, while a push waits and a sandbox has changes.
//
// Usage: console.mjs FILE, which holds the link, the URLs and the tokens as JSON.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import process from "node:process";
import axe from "axe-core";
import { chromium } from "playwright-core";

const { link, exposed, markup, served, agent, approver } = JSON.parse(readFileSync(process.argv[2], "utf8"));
// No name resolves, so the browser itself calls nobody.
const args = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];
const browser = await chromium.launch({ executablePath: "/usr/bin/chromium", args });
const context = await browser.newContext();
const page = await context.newPage();
const faults = [];
page.on("pageerror", (error) => faults.push(error)).on("dialog", (dialog) => faults.push(dialog.message()) && dialog.dismiss());

async function checkLooks() {
  await page.waitForFunction(() => !document.querySelector('[aria-disabled="true"]'));
  await page.evaluate(axe.source);
  const backgrounds = [];
  for (const colorScheme of ["light", "dark"]) {
    await page.emulateMedia({ colorScheme });
    const { violations } = await page.evaluate(() => globalThis.axe.run({ runOnly: ["wcag2a", "wcag2aa"] }));
    assert.deepEqual(violations.flatMap(({ id, nodes }) => nodes.map(({ html }) => `${colorScheme}, ${id}: ${html}`)), []);
    backgrounds.push(await page.evaluate(() => getComputedStyle(document.body).backgroundColor));
  }
  assert.notEqual(...backgrounds);
  assert.equal(await page.locator("main img").count(), 0);
}

await page.goto(link);
const request = page.getByRole("article");
await request.getByText("creates refs/heads/main").waitFor();
await page.getByRole("cell", { name: /MiB/ }).first().waitFor();
assert.ok(!page.url().includes("login"));
assert.deepEqual(await context.cookies(), []);
await checkLooks();

// A sandbox's page tries the console: as it is served, and as if its own policy did not hold it back.
for (const lax of [false, true]) {
  const hostile = await context.newPage();
  if (lax) await hostile.route(`${exposed}/`, (route) => route.fulfill({ contentType: "text/html", body: "" }));
  await hostile.goto(exposed);
  const origin = new URL(link).origin;
  const id = await request.getAttribute("data-key");
  const learnt = await hostile.evaluate(async ({ origin, id }) => {
    const frame = document.body.appendChild(Object.assign(document.createElement("iframe"), { src: origin }));
    const popup = open(origin);
    await fetch(`${origin}/v1/approvals/${id}/approve`, { method: "POST", mode: "no-cors", credentials: "include" }).catch(() => {});
    await new Promise((resolve) => setTimeout(resolve, 500));
    const tries = [
      async () => (await fetch(`${origin}/v1/approvals`, { credentials: "include" })).text(),
      async () => frame.contentDocument.body.textContent,
      async () => popup.sessionStorage.token,
      async () => sessionStorage.token ?? localStorage.token ?? document.cookie,
    ];
    return (await Promise.allSettled(tries.map((attempt) => attempt()))).map(({ value }) => value).filter(Boolean);
  }, { origin, id });
  assert.deepEqual(learnt, []);
  assert.equal(await hostile.frameLocator("iframe").getByText("Fumehood").count(), 0);
}
await Promise.all(context.pages().filter((other) => other !== page).map((other) => other.close()));

// From here on, the keyboard alone. With no request selected, `a` does nothing.
await page.keyboard.press("a");
await page.reload();
await request.locator('[aria-disabled="false"]').first().waitFor();
for (const key of "ja") await page.keyboard.press(key);
await request.waitFor({ state: "detached" });

for (const key of ["j", "Enter"]) await page.keyboard.press(key);
await page.getByRole("listitem").filter({ hasText: "git push origin main" }).getByText("exit 0").waitFor();
await page.getByRole("listitem").filter({ hasText: "git-receive-pack" }).getByText("approved").waitFor();
assert.match(await page.getByRole("listitem").filter({ hasText: markup }).textContent(), /# \\u\{1b\}\[31m/);
await checkLooks();

await page.keyboard.press("c");
await page.getByText("3 files changed, 2 flagged").waitFor();
await page.locator("summary").first().getByText("runs on host").waitFor();
await page.locator("summary").getByText(markup).waitFor();
await page.getByText(`+\\u{1b}[2J${markup}`).waitFor();
await checkLooks();
await page.getByRole("button", { name: "Apply" }).press("Enter");
await request.getByText(".envrc").first().waitFor();
await request.locator('[aria-disabled="false"]').first().press("Enter");
await page.getByText("Applied 3 files.").waitFor();
await page.getByText("No changes.").waitFor();

// A shared server's console takes an approver's token, and no other.
await page.goto(served);
for (const [token, outcome] of [["wrong", /is wrong/], [agent, /needs approver/], [approver, "Live"]]) {
  await page.getByLabel("Token").fill(token);
  await page.keyboard.press("Enter");
  await page.getByText(outcome).waitFor();
}
await page.getByRole("cell", { name: "dev" }).waitFor();
assert.deepEqual(faults, []);
await browser.close();
