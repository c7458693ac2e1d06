// Where one request's time went, and why.

import { bar, byId, element, time } from "./dom.js";

export const REASONS = {
  least_slack: "it had the least slack of those that a backend could take",
  demoted: "it could no longer meet its TTFT, so it went behind those that could",
  waited_longest: "it had waited as long as any request may",
  batch: "batch work goes when nothing else waits",
  least_loaded: "it went at once to the least-loaded backend",
  length_aware: "this backend could meet its TTFT",
  infeasible: "no backend could meet its TTFT",
  failover: "its backend failed",
  drain: "its backend was drained",
  kv_pressure: "its backend was running out of KV",
  tpot_slack: "it was running out of TPOT slack",
  "hand-off": "handed off after its prefill",
  least_cost: "this decoder had the shortest wait and step",
  step_too_slow: "steps with a prefill in them are too slow for its TPOT here",
  step_fits_tpot: "even a full step here fits its TPOT",
  decode_heavy: "this backend is decode-heavy",
  prefix_reused: "its prefix is cached here",
  request_features: "it has a feature that cannot cross a seam",
  single_backend: "there is only one backend",
  no_connector: "this backend has no KV connector",
  no_link: "no backend can take KV from this one",
  no_room: "no decoder had room in time",
  no_lease: "the backend gave no lease",
  slow_link: "the transfer would cost more than it gains",
  transfer_cap: "too much KV was in transfer",
  foreign_load: "most of the fleet's load bypasses the gateway",
  policy: "the policy always does",
};
const COLOURS = { queue: "bad", prefill: "prefill", decode: "decode" };

const because = (reason) => REASONS[reason] ?? reason;

function explain(phase) {
  const parts = [];
  if (phase.name === "tokenize") parts.push(`${phase.prompt_tokens} tokens, counted by ${phase.method}`);
  else if (phase.placement) parts.push(`${phase.placement === "pin" ? "Pinned" : "To be handed off"}, because ${because(phase.placement_reason)}`);
  else if (phase.reason) parts.push(`${phase.name === "queue" ? "Left the queue because" : "Because"} ${because(phase.reason)}`);
  if (phase.predicted_ms) parts.push(`Predicted: ${time(phase.predicted_ms)}`);
  if (phase.fault) parts.push(`This leg failed: ${phase.fault}`);
  return parts.map((part) => `${part}. `).join("");
}

function traceLink(request, traceUi) {
  if (!request.trace_id) return element("p", "quiet", "It has no trace: tracing is off, or it was not sampled.");
  if (!traceUi) return element("p", "quiet", `Trace ${request.trace_id}. Set trace_ui to get a link.`);
  const link = element("a", "", "Open its trace");
  Object.assign(link, { href: `${traceUi}/trace/${request.trace_id}`, target: "_blank", rel: "noreferrer" });
  return element("p", "", link);
}

export function showDetail(request, traceUi) {
  const against = (name, value, slo) =>
    element("span", slo && value > slo ? "bad" : "", `${name} ${time(value)}${slo ? ` of ${time(slo)}` : ""}. `);
  const total = request.phases.reduce((sum, phase) => sum + phase.ms, 0) || 1;
  let before = 0;
  const phases = request.phases.map((phase) => {
    const where = [phase.source, phase.backend].filter(Boolean).join(" → ");
    const span = bar(phase.ms / total, COLOURS[phase.name] ?? "quiet", before / total);
    before += phase.ms;
    const title = element("p", "", element("b", "", phase.name), ` ${time(phase.ms)} `, element("span", "quiet", where));
    return element("li", "", title, span, element("p", "quiet", explain(phase)));
  });
  byId("detail-title").textContent = `Request ${request.request_id}`;
  byId("detail-body").replaceChildren(
    element("p", "quiet", `${request.model}, class ${request.slo_class}, tenant ${request.tenant}, status ${request.status}`),
    element("p", "", against("TTFT", request.ttft_ms, request.ttft_slo_ms), against("TPOT", request.tpot_ms, request.tpot_slo_ms), `Longest stall ${time(request.stall_ms)}.`),
    element("ul", "", ...phases),
    traceLink(request, traceUi),
  );
  byId("detail").showModal();
}
