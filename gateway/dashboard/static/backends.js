// A card for each backend, with its button to drain it.

import { admin } from "./admin.js";
import { bar, button, element, fill, percent, report, time } from "./dom.js";

const serves = (backend) => backend.up && !backend.draining;

export function showBackends(state, onChange) {
  fill("backends", state.backends.map((backend) => card(backend, state, onChange)));
}

function card(backend, state, onChange) {
  const action = backend.draining ? "undrain" : "drain";
  const toggle = button(backend.draining ? "Undrain" : "Drain", backend.name, () => act(action, backend).then(onChange));
  toggle.setAttribute("aria-label", `${action} ${backend.name}`);
  const role = ["aggregated", "cache-aware"].includes(state.policy) ? "up" : `${backend.role}-heavy`;
  const foreign = backend.foreign_requests ? `, ${backend.foreign_requests} from elsewhere` : "";
  const trouble = troubleOf(backend);
  return element(
    "li", "", toggle,
    element("b", "", backend.name),
    element("p", trouble ? "bad" : backend.role, trouble || role + (backend.warming_up ? ", warming up" : "")),
    element("p", "", `${backend.decodes} streams, ${backend.prefills} prefilling${foreign}`),
    bar(backend.kv_usage ?? 0, backend.role),
    element("p", "quiet", `KV ${backend.kv_usage === null ? "unknown" : percent(backend.kv_usage)}, step ${time(backend.decode_step_ms)}`),
    element("p", "quiet", `${backend.models[0] ?? "no model yet"}, sessions: ${backend.sessions}`),
  );
}

function troubleOf(backend) {
  const down = backend.up ? "" : `down: ${backend.problem ?? "not probed yet"}`;
  return [backend.draining && "draining", down || (backend.on_trial && "failing requests")].filter(Boolean).join(", ");
}

async function act(action, { name }) {
  if (action === "drain") {
    // The page may be paused, and its cards old.
    const status = await admin("status");
    if (!status.ok) return report(`Could not drain ${name}. ${status.problem}`, true);
    if (!confirm(warning(name, status.body.backends))) return;
  }
  const { ok, status, body, problem } = await admin(`backends/${encodeURIComponent(name)}/${action}`, "POST");
  if (!status) return report(`It is not known whether the ${action} of ${name} took effect. ${problem}`, true);
  if (!ok) return report(`Could not ${action} ${name}. ${problem}`, true);
  report(action === "drain" ? drained(body) : `${name} is no longer drained.`, false);
}

function warning(name, backends) {
  const others = backends.filter((backend) => backend.name !== name && serves(backend));
  const own = backends.find((backend) => backend.name === name && serves(backend))?.models ?? [];
  const stranded = own.filter((model) => !others.some((backend) => backend.models.includes(model)));
  if (!stranded.length) return `Move every stream off ${name}?`;
  return `${name} is the last backend that serves ${stranded.join(", ")}. If you drain it, new requests for that will fail. Drain it?`;
}

function drained({ name, empty, streams, unmovable, unknown_because: unknown }) {
  if (empty) return `${name} is drained and empty.`;
  const reasons = [...new Set(unmovable.map((stream) => stream.reason))].join("; ");
  const staying = reasons ? ` Some cannot move, and will end there: ${reasons}.` : "";
  return `${name} is draining. Streams still on it: ${streams}.${staying}${unknown ? ` There may be more: ${unknown}.` : ""}`;
}
