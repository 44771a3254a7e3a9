// Logging in, choosing the view, and keeping it current from one stream of events.

/** @import { Bearer, LogEntry, Overview, PendingApproval } from "fumehood" */
import { Refusal, call, hasToken, keepToken, listen, redeem } from "./api.js";
import { showApprovals } from "./approvals.js";
import { fill, h, one, prose } from "./dom.js";
import { listenForKeys } from "./keys.js";
import { sandboxView } from "./sandbox.js";
import { noteUsage, overviewView, showNav } from "./sandboxes.js";

/** @typedef {{element: HTMLElement, update?: (overview: Overview) => void, hear?: (record: LogEntry) => void}} View */

/** @type {Overview | undefined} */
let overview;
/** @type {PendingApproval[]} */
let approvals = [];
/** @type {View | undefined} */
let view;
let asked = 0;

function place() {
  const [, id, changes] = /^#\/sandbox\/((?:sb|snap)_[0-9a-f]+)(\/changes)?$/.exec(location.hash) ?? [];
  return { id: /** @type {string | undefined} */ (id), showsChanges: Boolean(changes) };
}

function draw() {
  if (!overview) return;
  const [{ id }, { sandboxes }] = [place(), overview];
  const nameOf = (/** @type {string} */ wanted) => sandboxes.find(({ sandbox_id }) => sandbox_id === wanted)?.name ?? wanted;
  // Kept work is no sandbox, so a request to apply it names none.
  const own = approvals.filter(({ sandbox_id, tool }) => !id || sandbox_id === id || (id.startsWith("snap_") && !sandbox_id && tool === "apply"));
  showApprovals(one("#approvals"), own, nameOf);
  showNav(one("nav"), overview, approvals.map(({ sandbox_id }) => sandbox_id), id);
  view?.update?.(overview);
  document.title = approvals.length > 0 ? `(${approvals.length}) Fumehood` : "Fumehood";
}

function navigate() {
  const { id, showsChanges } = place();
  view = id ? sandboxView(id, showsChanges) : overviewView();
  fill(one("#view"), view.element);
  draw();
}

async function readApprovals() {
  const turn = ++asked;
  const queue = await call("GET", "/approvals");
  if (turn === asked) approvals = queue.approvals;
  draw();
}

/** @param {string} state @param {string} text */
function showStatus(state, text) {
  fill(one("#status"), h("span", { class: `dot ${state}` }), text);
}

/** @param {string} name @param {any} data */
function hear(name, data) {
  if (name === "ready") {
    showStatus("running", "Live");
    // A diff that is being read stays as it is.
    if (!view || !place().showsChanges) navigate();
    readApprovals();
  } else if (name === "overview") {
    noteUsage((overview = data));
    draw();
  } else if (name === "record") {
    view?.hear?.(data);
    if (data.event.startsWith("approval_")) readApprovals();
  }
}

/** @param {string} cause */
function askForToken(cause) {
  keepToken(null);
  [one("#login").hidden, one("#app").hidden, one("#log-out").hidden] = [false, true, true];
  fill(one("#login-error"), prose(cause));
  fill(one("#status"));
  one("#token").focus();
}

async function stayCurrent() {
  for (let failures = 0; ; failures++) {
    try {
      /** @type {Bearer} */
      const { role } = await call("GET", "/whoami");
      if (role !== "approver") return askForToken(`This token has the role \`${role}\`, and the console needs \`approver\`.`);
      [one("#login").hidden, one("#app").hidden, one("#log-out").hidden, failures] = [true, false, false, 0];
      await listen(hear);
    } catch (error) {
      if (error instanceof Refusal && error.status === 401) return askForToken("That token is wrong, or has ended.");
    }
    showStatus("stopped", "Not connected, so this may be out of date");
    await new Promise((resolve) => setTimeout(resolve, Math.min(5000, 250 * 2 ** failures)));
  }
}

listenForKeys();
addEventListener("hashchange", () => hasToken() && navigate());
one("#log-out").addEventListener("click", () => {
  keepToken(null);
  location.reload();
});
one("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  const input = /** @type {HTMLInputElement} */ (one("#token"));
  keepToken(input.value.replace(/[^!-~]/g, ""));
  input.value = "";
  stayCurrent();
});

const code = /^#login=(\w+)$/.exec(location.hash)?.[1];
if (code) history.replaceState(null, "", "#/");
const refusal = code ? await redeem(code).then(() => "", (error) => error.message) : "";
if (hasToken()) stayCurrent();
else askForToken(refusal);
