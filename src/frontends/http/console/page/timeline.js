// A sandbox's commands, network calls and approvals, newest first.

/** @import { LogEntry, Timeline } from "fumehood" */
import { call } from "./api.js";
import { clock, count, duration, fill, h, problem, prose, size } from "./dom.js";

const MAX_ROWS = 1000;
const FILTERS = { all: "All", command: "Commands", network: "Network", file: "Files", answer: "Approvals" };
/** @type {Record<string, string>} */
const KINDS = {
  exec: "command", run_code: "command", process: "command",
  egress: "network", traffic: "network", expose: "network", request_access: "network",
  read_file: "file", write_file: "file", edit_file: "file", changes: "file", apply: "file", applied: "file", synced: "file",
};

/** @param {string} tone @param {string} text */
function chip(tone, text) {
  return h("span", { class: `chip ${tone}` }, text);
}

/** @param {LogEntry & Record<string, any>} record @returns {import("./dom.js").Child[]} */
function describe({ event, tool, arguments: given, summary, host, port, sent, received }) {
  if (event === "traffic") return [h("code", {}, `${host}:${port}`), ` ${size(sent)} sent, ${size(received)} received`];
  if (given?.command) return [h("code", { class: "command" }, given.command)];
  if (tool === "egress") return [h("code", {}, `${given.method ?? given.kind} ${given.host}${given.port ? `:${given.port}` : ""}${given.url_path ?? ""}`)];
  return prose(summary ?? "");
}

/** @param {string} id @returns {import("./main.js").View} */
export function timelineView(id) {
  const list = h("ol", { class: "card timeline", "data-filter": "all" });
  const outcome = h("div");
  const filters = h("div", { class: "filters", role: "group", "aria-label": "Show" },
    Object.entries(FILTERS).map(([kind, label]) => {
      const choose = (/** @type {Event} */ { currentTarget }) => {
        list.dataset.filter = kind;
        for (const button of filters.children) button.ariaPressed = String(button === currentTarget);
      };
      return h("button", { "aria-pressed": String(kind === "all"), click: choose }, label);
    }));
  /** @type {LogEntry[] | undefined} What comes while the past is being read. */
  let early = [];
  let last = 0;

  /** @param {LogEntry & Record<string, any>} record */
  function add(record) {
    const { seq, event, tool, decision, summary } = record;
    if (seq <= last || !summary) return;
    last = seq;
    const own = list.querySelector(`[data-seq="${Number(record.call)}"]`);
    if (own && event === "exited") {
      const code = record.reported.exit_code;
      const end = record.timed_out ? chip("bad", "timed out") : chip(code === 0 ? "good" : "bad", `exit ${code}`);
      fill(own.children[3], h("span", { class: "muted" }, duration(record.duration_ms)), end);
    } else if (own && event === "failed") {
      own.children[2].append(h("small", {}, prose(record.error)));
      fill(own.children[3], chip("bad", "failed"));
    } else {
      const kind = KINDS[tool ?? event] ?? (event.startsWith("approval") ? "answer" : "sandbox");
      const isPlain = tool === "egress" || record.arguments?.command;
      list.prepend(h("li", { class: kind, "data-seq": String(seq) },
        clock(record.time),
        h("span", { class: "kind" }, kind === "answer" ? "approval" : kind),
        h("div", {}, describe(record), isPlain && record.refusal && h("small", {}, prose(record.refusal))),
        h("span", { class: "result" },
          record.arguments?.credentials && chip("warn", count(record.arguments.credentials.length, "credential")),
          decision === "deny" && chip("bad", "refused"),
          decision === "ask" && chip("warn", "asked"),
          record.approvals && chip("good", "approved"))));
      list.children[MAX_ROWS]?.remove();
    }
  }

  call("GET", `/sandboxes/${id}/timeline`)
    .then((/** @type {Timeline} */ { records }) => records.forEach(add), (error) => fill(outcome, problem(error)))
    .finally(() => {
      early?.forEach(add);
      early = undefined;
    });
  return {
    element: h("div", {}, filters, outcome, list),
    hear(record) {
      if (record.sandbox_id !== id) return;
      if (early) early.push(record);
      else add(record);
    },
  };
}
