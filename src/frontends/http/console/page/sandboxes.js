// All sandboxes at a glance: in the side bar, and as a table with their usage.

/** @import { Overview, SandboxInfo } from "fumehood" */
import { clock, duration, fill, h, reconcile, size } from "./dom.js";

/** @type {Map<string, {cpu: number, at: number, percent?: number}>} */
const samples = new Map();

/** @param {Overview} overview */
export function noteUsage({ sandboxes }) {
  const at = performance.now();
  for (const { sandbox_id: id, usage } of sandboxes) {
    const old = samples.get(id);
    if (usage && (!old || at - old.at > 1500)) {
      samples.set(id, { cpu: usage.cpu_ms, at, percent: old && Math.max(0, (100 * (usage.cpu_ms - old.cpu)) / (at - old.at)) });
    }
  }
  for (const id of samples.keys()) if (!sandboxes.some((sandbox) => sandbox.sandbox_id === id)) samples.delete(id);
}

/** @param {SandboxInfo} sandbox @returns {[string, string][]} */
export function figures({ sandbox_id, usage, state }) {
  const percent = samples.get(sandbox_id)?.percent;
  const isLive = usage && state !== "stopped";
  return [
    ["CPU", isLive && percent !== undefined ? `${percent.toFixed(0)}%` : "–"],
    ["Memory", isLive ? size(usage.memory_bytes) : "–"],
    ["Disk", usage ? size(usage.disk_bytes) : "–"],
  ];
}

/** @param {SandboxInfo} sandbox */
export function title({ name, sandbox_id }) {
  return name ?? sandbox_id;
}

/** @param {SandboxInfo} sandbox */
function dot({ state }) {
  return h("span", { class: `dot ${state}`, role: "img", "aria-label": state, title: state });
}

/** @param {string} project */
function brief(project) {
  return project.split("/").at(-1) || project;
}

/**
 * @param {HTMLElement} nav
 * @param {Overview} overview
 * @param {(string | null)[]} asking The sandbox of each request that waits.
 * @param {string | undefined} current
 */
export function showNav(nav, { sandboxes, kept }, asking, current) {
  const badge = (/** @type {number} */ number) => number > 0 && h("span", { class: "badge", "aria-label": `${number} waiting` }, String(number));
  /** @type {[string, {href?: string, content: import("./dom.js").Child[]}][]} */
  const entries = [["", { href: "#/", content: [h("b", {}, "Overview"), badge(asking.length)] }]];
  if (sandboxes.length > 0) entries.push(["live", { content: ["Sandboxes"] }]);
  for (const sandbox of sandboxes) {
    const label = h("span", {}, h("b", {}, title(sandbox)), h("small", {}, brief(sandbox.project)));
    const waiting = asking.filter((id) => id === sandbox.sandbox_id).length;
    entries.push([sandbox.sandbox_id, { href: `#/sandbox/${sandbox.sandbox_id}`, content: [dot(sandbox), label, badge(waiting)] }]);
  }
  if (kept.length > 0) entries.push(["kept", { content: ["Unapplied work"] }]);
  for (const { snapshot_id, project, created_at } of kept) {
    const label = h("span", {}, h("b", {}, brief(project)), h("small", {}, "ended at ", clock(created_at)));
    entries.push([snapshot_id, { href: `#/sandbox/${snapshot_id}/changes`, content: [label] }]);
  }
  reconcile(nav, entries, ({ href, content }, old) => fill(old ?? (href ? h("a", { href }) : h("h2")), content));
  for (const link of nav.querySelectorAll("a")) link.ariaCurrent = link.dataset.key === (current ?? "") ? "page" : null;
}

/** @returns {import("./main.js").View} */
export function overviewView() {
  const rows = h("tbody");
  const headings = ["Sandbox", "Latest command", "Isolation"].map((name) => h("th", {}, name));
  const amounts = ["CPU", "Memory", "Disk", "Idle limit"].map((name) => h("th", { class: "number" }, name));
  const table = h("div", { class: "card table" }, h("table", {}, h("thead", {}, h("tr", {}, headings, amounts)), rows));
  const empty = h("p", { class: "card empty" }, "No sandbox is running. One appears here as soon as an agent creates it.");

  /** @param {SandboxInfo} sandbox @param {string | undefined} command @param {HTMLElement} [old] */
  function row(sandbox, command, old) {
    const link = () => h("a", { href: `#/sandbox/${sandbox.sandbox_id}`, "data-item": true }, title(sandbox));
    const element = old ?? h("tr", {}, h("td", {}, h("span"), link(), h("small", {}, sandbox.project)));
    const first = /** @type {Element} */ (element.firstElementChild);
    first.firstElementChild?.replaceWith(dot(sandbox));
    while (first.nextSibling) first.nextSibling.remove();
    const left = sandbox.state === "running" ? duration(1000 * sandbox.expires_in_seconds) : sandbox.state;
    element.append(
      h("td", { class: "latest" }, h("code", {}, command)),
      h("td", {}, sandbox.isolation, h("small", {}, `${sandbox.runtime}, ${sandbox.template}`)),
      ...[...figures(sandbox).map(([, value]) => value), left].map((value) => h("td", { class: "number" }, value)),
    );
    return element;
  }

  return {
    element: h("section", {}, h("h1", {}, "Sandboxes"), table, empty),
    update({ sandboxes, commands }) {
      [table.hidden, empty.hidden] = [sandboxes.length === 0, sandboxes.length > 0];
      reconcile(rows, sandboxes.map((sandbox) => [sandbox.sandbox_id, sandbox]), (sandbox, old) => row(sandbox, commands[sandbox.sandbox_id], old));
    },
  };
}
