// One sandbox's page: what it is, and its timeline or its changes.

import { call } from "./api.js";
import { diffView } from "./diff.js";
import { fill, h, problem } from "./dom.js";
import { figures, title } from "./sandboxes.js";
import { timelineView } from "./timeline.js";

/**
 * @param {string} id A sandbox's, or that of the snapshot that keeps an ended one's work.
 * @param {boolean} showsChanges
 * @returns {import("./main.js").View}
 */
export function sandboxView(id, showsChanges) {
  const isKept = id.startsWith("snap_");
  const [heading, about, usage, outcome] = [h("h1", {}, id), h("p", { class: "muted" }), h("dl", { class: "figures" }), h("div")];
  const destroy = async () => {
    if (!confirm(isKept ? "Discard this work for good?" : "Destroy this sandbox? Its unapplied changes are kept.")) return;
    await call("DELETE", `/${isKept ? "snapshots" : "sandboxes"}/${id}`).then(
      () => (location.hash = "#/"),
      (error) => fill(outcome, problem(error)),
    );
  };
  const end = h("button", { class: "danger", click: destroy }, isKept ? "Discard" : "Destroy");
  /** @type {(label: string, isChanges: boolean) => HTMLElement} */
  const tab = (label, isChanges) =>
    h("a", { href: `#/sandbox/${id}${isChanges ? "/changes" : ""}`, "data-shortcut": label[0].toLowerCase(), "aria-current": isChanges === showsChanges && "page" }, label);
  const changes = tab("Changes", true);
  const inner = showsChanges || isKept ? diffView(id) : timelineView(id);
  return {
    element: h("section", {},
      h("div", { class: "heading" }, h("div", {}, heading, about), usage, end),
      outcome,
      h("div", { class: "tabs" }, !isKept && tab("Timeline", false), changes),
      inner.element),
    hear: inner.hear,
    update({ sandboxes, kept }) {
      const sandbox = sandboxes.find(({ sandbox_id }) => sandbox_id === id);
      const work = kept.find(({ snapshot_id }) => snapshot_id === id);
      end.hidden = !sandbox && !work;
      changes.hidden = !showsChanges && !sandbox?.workspace;
      fill(usage, (sandbox ? figures(sandbox) : []).map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))));
      if (sandbox) {
        fill(heading, title(sandbox));
        fill(about, `${sandbox.project} · ${sandbox.template} on ${sandbox.runtime}, ${sandbox.isolation} · ${sandbox.state}`);
      } else if (work) {
        fill(heading, "Unapplied work");
        fill(about, `${work.project} · kept until ${new Date(work.kept_until ?? "").toLocaleString()}`);
      } else {
        fill(about, "It has ended.");
      }
    },
  };
}
