// A card for each backend, with its button to drain it.

import { admin } from "./admin.js";
import { bar, button, counted, element, keyed, percent, time } from "./dom.js";
import { follow, report } from "./notice.js";
import { fill } from "./updates.js";

const serves = (backend) => backend.up && !backend.draining;

export function showBackends(state, onChange) {
  fill("backends", state.backends.map((backend) => keyed(backend.name, card(backend, state, onChange))));
}

function card(backend, state, onChange) {
  const action = backend.draining ? "undrain" : "drain";
  const toggle = button(backend.draining ? "Undrain" : "Drain", () => act(action, backend).then(onChange));
  toggle.setAttribute("aria-label", `${action} ${backend.name}`);
  const role = ["aggregated", "cache-aware"].includes(state.policy) ? "up" : `${backend.role}-heavy`;
  const foreign = backend.foreign_requests ? `, ${backend.foreign_requests} from elsewhere` : "";
  const trouble = troubleOf(backend, state.drains[backend.name]);
  const kv = backend.up ? backend.kv_usage : null;
  const [model = "no model yet", ...more] = backend.models;
  return element(
    "li", "", toggle,
    element("b", "", backend.name),
    element("p", trouble ? "bad" : backend.role, trouble || role + (backend.warming_up ? ", warming up" : "")),
    element("p", "", `${counted(backend.decodes, "stream")}, ${backend.prefills} prefilling${foreign}`),
    bar(kv ?? 0, backend.role),
    element("p", "quiet", `KV ${kv === null ? "unknown" : percent(kv)}${backend.up ? `, step ${time(backend.decode_step_ms)}` : ""}`),
    element("p", "quiet", `${model}${more.length ? ` and ${more.length} more` : ""}, ${counted(backend.sessions, "session")}`),
  );
}

function troubleOf(backend, drain) {
  const drained = drain && (drain.draining ? (drain.empty ? "drained and empty" : "draining") : "takes no new sessions");
  const down = backend.up ? "" : `down: ${backend.problem ?? "not probed yet"}`;
  return [drained, down || (backend.on_trial && "failing requests")].filter(Boolean).join(", ");
}

async function act(action, { name }) {
  if (action === "drain") {
    // The page may be paused, and its cards old.
    const status = await admin("status");
    if (!status.ok) return report(`Could not drain ${name}. ${status.problem}`);
    if (!confirm(warning(name, status.body.backends))) return;
  }
  const { ok, status, problem } = await admin(`backends/${encodeURIComponent(name)}/${action}`, "POST");
  if (!status) return report(`It is not known whether the ${action} of ${name} took effect. ${problem}`);
  if (!ok) return report(`Could not ${action} ${name}. ${problem}`);
  follow(name);
}

function warning(name, backends) {
  const others = backends.filter((backend) => backend.name !== name && serves(backend));
  const own = backends.find((backend) => backend.name === name && serves(backend))?.models ?? [];
  const stranded = own.filter((model) => !others.some((backend) => backend.models.includes(model)));
  if (!stranded.length) return `Move every stream off ${name}?`;
  return `${name} is the last backend that serves ${stranded.join(", ")}. If you drain it, new requests for that will fail. Drain it?`;
}
