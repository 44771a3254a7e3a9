// The requests that wait for an answer, each with its exact effect.

/** @import { Extent, PendingApproval } from "fumehood" */
import { call } from "./api.js";
import { clock, fill, h, problem, prose, reconcile } from "./dom.js";

/** A click that was meant for what stood there a moment ago must approve nothing. */
const ARMING_MS = 600;
const LABELS = { once: "Approve once", sandbox: "Approve for this sandbox", always: "Approve always" };

/**
 * @param {HTMLElement} section
 * @param {PendingApproval[]} approvals
 * @param {(id: string) => string} nameOf
 */
export function showApprovals(section, approvals, nameOf) {
  const ids = approvals.map(({ id }) => id).join();
  if (section.dataset.ids === ids) return;
  section.dataset.ids = ids;
  reconcile(section, approvals.map((approval) => [approval.id, approval]), (approval, old) => old ?? card(approval, nameOf));
  const arm = (/** @type {boolean} */ isArmed) => {
    for (const button of section.querySelectorAll("button")) button.ariaDisabled = String(!isArmed);
  };
  arm(false);
  clearTimeout(Number(section.dataset.timer));
  section.dataset.timer = String(setTimeout(arm, ARMING_MS, true));
}

/**
 * @param {PendingApproval} approval
 * @param {(id: string) => string} nameOf
 */
function card({ id, sandbox_id, project, wishes, choices, meanings, rule, reason, expires_at, tool }, nameOf) {
  const outcome = h("div");
  /** @type {(verb: string, body: {extent?: Extent}) => (event: Event) => unknown} */
  const answer = (verb, body) => (event) =>
    /** @type {HTMLElement} */ (event.currentTarget).ariaDisabled === "true" ||
    call("POST", `/approvals/${id}/${verb}`, body).catch((error) => fill(outcome, problem(error)));
  const choice = (/** @type {Extent} */ extent, /** @type {number} */ index) =>
    h("div", { class: "choice" },
      h("button", { class: index === 0 && "primary", "data-shortcut": index === 0 && "a", "aria-describedby": `${id}-${extent}`, click: answer("approve", { extent }) }, LABELS[extent]),
      h("small", { id: `${id}-${extent}` }, meanings[index]));
  const page = `#/sandbox/${sandbox_id}${tool === "apply" ? "/changes" : ""}`;
  return h("article", { class: "card approval", tabindex: "0", "data-item": true, "aria-labelledby": `${id}-who` },
    h("p", { class: "who", id: `${id}-who` },
      h("span", {}, sandbox_id ? h("a", { href: page }, nameOf(sandbox_id)) : "A caller", " in ", h("code", {}, project), " wants to"),
      h("span", { class: "muted" }, "until ", clock(expires_at))),
    wishes.flatMap(({ summary, details }) => [
      h("h2", {}, prose(summary)),
      details.length > 0 && h("ul", {}, details.map((line) => h("li", {}, prose(line)))),
    ]),
    rule && h("p", { class: "muted" }, "Asked by ", h("q", {}, rule)),
    reason && h("p", { class: "muted" }, "The agent says: ", h("q", {}, reason)),
    h("div", { class: "choices" },
      choices.map(choice),
      h("div", { class: "choice" }, h("button", { class: "danger", "data-shortcut": "d", click: answer("deny", {}) }, "Deny"))),
    outcome);
}
