// Where one request's time went, and why.

import { bar, button, byId, clock, counted, element, time } from "./dom.js";
import { backendsOf, because, causeSentence, colourOf, phaseSentence, resultOf, whyCold } from "./words.js";

const COLOURS = { queue: "bad", prefill: "prefill", slices: "prefill", decode: "decode", upload: "quiet", tokenize: "quiet" };

function whatFailed({ fault, failed_backend: backend }) {
  if (fault === "no_resources") return "The gateway had no connection to spare";
  if (fault === "busy") return "The backend turned it away as busy";
  return backend ? `${backend} failed (${fault})` : `The transfer failed (${fault}), which either end may have caused`;
}

function explain(phase) {
  const parts = [];
  if (phase.prompt_tokens) parts.push(`${counted(phase.prompt_tokens, "token")}, counted by ${phase.method}`);
  if (phase.placement) {
    parts.push(`${phase.placement === "pin" ? "Pinned, to stay on this backend" : "To be handed off to another backend"}, because ${because(phase.placement_reason)}`);
  } else if (phase.name === "queue") {
    const why = phase.reason === "failover" ? "a backend came into service" : because(phase.reason);
    parts.push(phase.reason ? `It left the queue because ${why}` : "It has not been sent to a backend");
  } else if (phase.name === "hand-off") {
    parts.push(phase.reason === "least_loaded" ? "That was the least loaded" : `Chosen because ${because(phase.reason)}`);
  } else if (phase.reason && phase.name !== "slices") parts.push(`That was because ${because(phase.reason)}`);
  if (phase.with_decode) parts.push("Its answer comes in one piece, so the two cannot be timed apart");
  else if (phase.predicted_ms) parts.push(`Predicted: ${time(phase.predicted_ms)}`);
  if (phase.fault) parts.push(`${whatFailed(phase)}; any wait for another backend is counted here`);
  const stayed = phase.name === "hand-off" && phase.source === phase.backend;
  const what = stayed ? "It was to be handed off, but stayed on its backend." : phaseSentence(phase.name);
  return [what, ...parts.map((part) => `${part}.`)].filter(Boolean).join(" ");
}

function timeline(phases) {
  const whole = phases.reduce((sum, phase) => sum + phase.ms, 0) || 1;
  let before = 0;
  return phases.map((phase) => {
    const where = [phase.source, phase.backend].filter(Boolean).join(" → ");
    const span = bar(phase.ms / whole, phase.with_decode ? "decode" : (COLOURS[phase.name] ?? "other"), before / whole);
    before += phase.ms;
    const name = phase.with_decode ? `${phase.name} and decode` : phase.name;
    const title = element("p", "", element("b", "", name), ` ${time(phase.ms)} `, element("span", "quiet", where));
    return element("li", "", title, span, element("p", "quiet", explain(phase)));
  });
}

function headline(request) {
  const { result, status, message, error_code: code, cause } = request;
  const name = resultOf(request).replace(/^(met|missed)$/, "$1 its SLOs");
  const lasted = ` It ${result === "running" ? "had lasted" : "lasted"} ${time(request.duration_ms)}${result === "running" ? " when this was opened" : ""}.`;
  const error = status >= 400 && status !== 499 ? ` Its client got ${status}${code ? ` (${code})` : ""}${message ? `: ${message}` : "."}` : "";
  const title = element("b", colourOf(request), `${name[0].toUpperCase()}${name.slice(1)}.`);
  const idle = request.idle_ttft_ms ?? request.idle_tpot_ms;
  const why = [
    cause && causeSentence(cause),
    request.cause_backend && `That was ${request.cause_backend}.`,
    idle && `Its ${request.idle_ttft_ms ? "TTFT" : "TPOT"} there would be about ${time(idle)}.`,
  ];
  return element("p", "", title, ...why.filter(Boolean).map((sentence) => ` ${sentence}`), error, lasted);
}

function speeds(request) {
  const against = (name, value, slo) =>
    element("span", slo && value > slo ? "bad" : "", `${name} ${time(value)}${slo ? `, for an SLO of ${time(slo)}` : ""}. `);
  if (request.ttft_ms === null) return "";
  const stall = element("span", request.stall_limit_met ? "" : "bad", `Longest gap between tokens ${time(request.stall_ms)}.`);
  return element("p", "", against("TTFT", request.ttft_ms, request.ttft_slo_ms), against("TPOT", request.tpot_ms, request.tpot_slo_ms), stall);
}

function trace(id, traceUi) {
  if (!id || !traceUi) return id;
  return Object.assign(element("a", "", id), { href: `${traceUi}/trace/${id}`, target: "_blank", rel: "noreferrer" });
}

function facts(request, traceUi, searchFor) {
  const searching = (text, field) => text && button(text, () => {
    byId("detail").close();
    searchFor(field ? `${field}:"${text}"` : text);
  }, "link");
  const cached = `${counted(request.cached_tokens, "token")}, ${request.cached_is_reported ? "as its backend reported" : "as predicted"}`;
  return Object.entries({
    Arrived: clock(request.timestamp),
    User: searching(request.user, "user"),
    Key: searching(request.key, "key"),
    Tenant: request.tenant,
    Session: searching(request.session),
    Call: [request.route, request.model, request.slo_class && `class ${request.slo_class}`].filter(Boolean).join(", "),
    "Model asked for": request.requested_model,
    Tokens: request.input_tokens && `${request.input_tokens} in, ${request.output_tokens} out`,
    Cached: request.input_tokens && request.slo_class && cached + (request.cold ? `; cold: ${whyCold(request.cold)}` : ""),
    Backends: backendsOf(request).join(" → "),
    Trace: trace(request.trace_id, traceUi),
  }).flatMap(([name, value]) => (value ? [element("dt", "", name), element("dd", "", value)] : []));
}

export function showDetail(request, traceUi, searchFor) {
  byId("detail-title").textContent = `Request ${request.request_id}`;
  byId("detail-body").replaceChildren(
    headline(request),
    speeds(request),
    element("ul", "", ...timeline(request.phases)),
    element("dl", "", ...facts(request, traceUi, searchFor)),
  );
  byId("detail").showModal();
}

byId("close").addEventListener("click", () => byId("detail").close());
