// A sandbox's changes, with their flags. The button applies exactly what is shown, by its digest.

/** @import { Applied, ChangedFile, ChangeList, Flag } from "fumehood" */
import { call } from "./api.js";
import { count, fill, h, problem, prose } from "./dom.js";

/** So many files, or lines of one, are drawn at a time. */
const STEP = 500;
const OPEN_FILES = 30;
/** @type {Record<Flag, string>} */
const FLAGS = {
  refused: "It can never be applied",
  runs_on_host: "Your machine runs or obeys it by itself",
  executable: "It is newly executable",
  symlink: "It is a link",
  secret: "It looks like a secret",
  unignores: "It lets more of your files into sandboxes",
  dependencies: "It changes dependencies",
  license: "It changes a licence",
  invisible_unicode: "It has characters that hide or reorder text",
  reverts: "It takes back an edit of yours",
  hard_link: "Your file has another name, which this affects too",
};

/**
 * Each file's lines, in the order of the files. One that became a link has the same heading twice.
 * @param {string} diff
 */
function sections(diff) {
  /** @type {string[][]} */
  const all = [];
  for (const line of diff.split("\n").slice(0, -1)) {
    if (line.startsWith("diff --git ") && line !== all.at(-1)?.[0]) all.push([]);
    all.at(-1)?.push(line);
  }
  return all;
}

/** @param {string[]} lines @returns {{kind: string, numbers: string[], text: string}[]} */
function rowsOf(lines) {
  let [before, after, isHeading] = [0, 0, true];
  return lines.flatMap((text) => {
    const hunk = /^@@ -(\d+)\S* \+(\d+)/.exec(text);
    isHeading = !hunk && (isHeading || text.startsWith("diff "));
    if (hunk) [before, after] = [Number(hunk[1]), Number(hunk[2])];
    if (isHeading && /^(diff|---|\+\+\+|rename|new file mode 100644|deleted file)/.test(text)) return [];
    if (hunk || isHeading || text.startsWith("\\")) return [{ kind: "meta", numbers: ["", ""], text }];
    const kind = { "+": "added", "-": "removed" }[text[0]] ?? "kept";
    return [{ kind, numbers: [kind === "added" ? "" : String(before++), kind === "removed" ? "" : String(after++)], text }];
  });
}

/**
 * @template T
 * @param {HTMLElement} parent
 * @param {T[]} items
 * @param {string} noun
 * @param {(item: T) => HTMLElement} render
 */
function inSteps(parent, items, noun, render) {
  parent.append(...items.slice(0, STEP).map(render));
  if (items.length <= STEP) return;
  const more = h("button", { class: "more" }, `${count(items.length - STEP, noun)} more`);
  more.addEventListener("click", () => {
    more.remove();
    inSteps(parent, items.slice(STEP), noun, render);
  });
  parent.append(more);
}

/** @param {{file: ChangedFile, lines?: string[], isOpen: boolean}} entry */
function fileCard({ file: { path, from, status, flags }, lines, isOpen }) {
  const rows = rowsOf(lines ?? []);
  const body = h("div", { class: "lines" }, !lines && h("p", { class: "problem" }, "Its diff is not shown, since the whole is too large."));
  const total = (/** @type {string} */ wanted) => rows.filter(({ kind }) => kind === wanted).length;
  const card = h("details", { class: "card file", open: isOpen },
    h("summary", { "data-item": true },
      h("span", { class: `chip ${status}` }, status),
      h("code", {}, [from, path].filter(Boolean).join(" → ").replaceAll("\n", "\\n")),
      flags.map((flag) => h("span", { class: `chip ${flag === "refused" ? "bad" : "warn"}` }, flag.replaceAll("_", " "))),
      h("span", { class: "totals" }, h("ins", {}, `+${total("added")}`), h("del", {}, `−${total("removed")}`))),
    flags.length > 0 && h("p", { class: "why" }, flags.map((flag) => `${FLAGS[flag]}. `)),
    body);
  const line = (/** @type {typeof rows[0]} */ { kind, numbers, text }) =>
    h("div", { class: kind }, numbers.map((number) => h("i", {}, number)), h("code", {}, text));
  const draw = () => inSteps(body, rows, "line", line);
  if (isOpen) draw();
  else card.addEventListener("toggle", draw, { once: true });
  return card;
}

/** @param {string} id @returns {import("./main.js").View} */
export function diffView(id) {
  const [bar, outcome, cards] = [h("div", { class: "bar" }, h("span", { class: "muted" }, "Comparing…")), h("div", { role: "status" }), h("div")];
  const complain = (/** @type {unknown} */ error) => fill(outcome, problem(error));
  const remarks = (/** @type {string[]} */ notes = []) => notes.map((note) => h("p", { class: "muted" }, prose(note)));

  async function load() {
    /** @type {ChangeList} */
    const { files, diff, digest, notes } = await call("GET", `/sandboxes/${id}/diff`);
    const all = sections(diff);
    const entries = files.map((file, index) => ({ file, lines: all.at(index), isOpen: false }));
    entries.sort((a, b) => Math.sign(b.file.flags.length) - Math.sign(a.file.flags.length));
    entries.slice(0, OPEN_FILES).forEach((entry) => (entry.isOpen = true));
    const flagged = files.filter(({ flags }) => flags.length > 0).length;
    const apply = h("button", { class: "primary", disabled: files.length === 0 }, "Apply");
    apply.addEventListener("click", () => {
      apply.disabled = true;
      fill(outcome, flagged > 0 && h("p", { class: "muted" }, "Flagged files need your approval, above."));
      change(`/sandboxes/${id}/apply`, { digest }, "Applied").finally(() => (apply.disabled = false));
    });
    const summary = files.length === 0 ? "No changes." : `${count(files.length, "file")} changed${flagged ? `, ${flagged} flagged` : ""}`;
    fill(bar, h("b", {}, summary), h("button", { click: () => load().catch(complain) }, "Refresh"), apply);
    inSteps(fill(cards, remarks(notes)), entries, "file", fileCard);
  }

  /** @param {string} path @param {object} body @param {string} verb */
  async function change(path, body, verb) {
    try {
      /** @type {Applied} */
      const { applied, conflicts, undo_id, notes } = await call("POST", path, body);
      const undo = undo_id && h("button", { click: () => change(`/applies/${undo_id}/undo`, {}, "Took back") }, "Undo");
      const files = applied.length < 200 ? count(applied.length, "file") : "200 files or more";
      fill(outcome,
        applied.length > 0 && h("p", { class: "done" }, `${verb} ${files}.`, undo),
        conflicts.map((conflict) => h("p", { class: "problem" }, h("code", {}, conflict.path), `: ${conflict.reason}`)),
        remarks(notes));
      await load();
    } catch (error) {
      complain(error);
    }
  }

  load().catch((error) => fill(bar, problem(error)));
  return { element: h("div", {}, bar, outcome, cards) };
}
