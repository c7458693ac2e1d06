// Reads /admin/dashboard once a second, and shows it.

import { REASONS, showDetail } from "./detail.js";
import { bar, button, byId, element, fill, percent, time } from "./dom.js";
import * as plots from "./plots.js";

const KEPT = 400;
const LISTED = 15;
const MOVES_LISTED = 9;

let state = null;
let requests = [];
let paused = false;

const open = (request) => showDetail(request, state.trace_ui);
const draw = { scatter: plots.scatter(open), sliders: plots.sliders(), queue: plots.queue() };

function admin(path, method = "GET") {
  const headers = { authorization: `Bearer ${sessionStorage.getItem("key")}` };
  return fetch(`admin/${path}`, { method, headers, signal: AbortSignal.timeout(5000) });
}

function complain(message) {
  byId("problem").textContent = message;
  byId("problem").hidden = !message;
}

async function refresh() {
  const key = sessionStorage.getItem("key");
  if (!key) byId("sign-in").hidden = false;
  if (!key || paused) return;
  try {
    const response = await admin(`dashboard?after=${requests.at(-1)?.number ?? 0}`);
    const body = await response.json();
    if (response.status === 401 && key === sessionStorage.getItem("key")) sessionStorage.removeItem("key");
    if (!response.ok) return complain(body.error.message);
    // Each replica numbers its own requests.
    const known = state?.replica === body.replica || !requests.length;
    const last = requests.at(-1)?.number ?? 0;
    requests = known ? [...requests, ...body.recent.filter((each) => each.number > last)].slice(-KEPT) : [];
    state = body;
    byId("sign-in").hidden = true;
  } catch {
    return complain("The gateway does not answer. This is the last that it showed.");
  }
  complain(state.state_degraded ? "Redis cannot be used, so this replica schedules alone." : "");
  show();
}

function show() {
  document.querySelector("main").hidden = byId("pause").hidden = false;
  const others = state.other_replicas.length;
  byId("about").textContent = `Policy ${state.policy}` + (others ? `. Requests and queue are those of one replica of ${others + 1}.` : "");
  byId("emulated").hidden = !state.backends.some((backend) => backend.emulated);
  byId("verdict").textContent = state.verdict;
  byId("waiting").textContent = `${state.queue} waiting`;
  const classes = Object.entries(state.attainment).sort();
  fill("attainment", classes.length ? classes.map(attainmentRow) : [element("p", "quiet", "No request has ended.")]);
  const moves = state.moves.toSorted((a, b) => (a.reason === "hand-off") - (b.reason === "hand-off") || b.time - a.time);
  const shown = moves.filter((move) => state.samples.at(-1)?.time - move.time < 60).slice(0, MOVES_LISTED);
  fill("moves", shown.length ? shown.sort((a, b) => b.time - a.time).map(moveRow) : [element("li", "quiet", "None in the last minute.")]);
  fill("backends", state.backends.map(backendCard));
  showRequests();
  showSliders();
  draw.scatter(requests);
  draw.queue(state.samples);
}

function attainmentRow([name, { met, requests: all }]) {
  const share = met / all;
  return element("li", "", element("span", "", name), bar(share, share >= 0.9 ? "good" : "bad"), element("span", "", `${percent(share)} of ${all}`));
}

function moveRow(move) {
  const why = `${REASONS[move.reason] ?? move.reason}${move.tokens > 1 ? `, at token ${move.tokens}` : ""}`;
  return element("li", "", `${move.source} → ${move.target} `, element("span", move.reason === "failover" ? "bad" : "quiet", why));
}

function backendCard(backend) {
  const action = backend.draining ? "undrain" : "drain";
  const toggle = button(backend.draining ? "Undrain" : "Drain", backend.name, () => {
    if (backend.draining || confirm(`Move every stream off ${backend.name}?`)) {
      admin(`backends/${encodeURIComponent(backend.name)}/${action}`, "POST").finally(refresh);
    }
  });
  toggle.setAttribute("aria-label", `${action} ${backend.name}`);
  const trouble = !backend.up ? `down: ${backend.problem ?? "not probed yet"}` : backend.draining ? "draining" : backend.on_trial ? "failing requests" : "";
  const role = state.policy === "aggregated" ? "up" : `${backend.role}-heavy`;
  const foreign = backend.foreign_requests ? `, ${backend.foreign_requests} from elsewhere` : "";
  return element(
    "li", "", toggle,
    element("b", "", backend.name),
    element("p", trouble ? "bad" : backend.role, trouble || role + (backend.warming_up ? ", warming up" : "")),
    element("p", "", `${backend.decodes} streams, ${backend.prefills} prefilling${foreign}`),
    bar(backend.kv_usage ?? 0, backend.role),
    element("p", "quiet", `KV ${backend.kv_usage === null ? "unknown" : percent(backend.kv_usage)}, step ${time(backend.decode_step_ms)}, ${backend.models[0] ?? "no model yet"}`),
  );
}

function showRequests() {
  // The rows hold still while the keyboard is among them.
  if (byId("requests").querySelector(":focus-visible") || byId("detail").open) return;
  const wanted = requests.filter((request) => !byId("only-misses").checked || request.outcome !== "met");
  const cell = (text, className = "") => element("td", className, text);
  const timed = (value, slo) => cell(time(value), slo && value > slo ? "bad" : "");
  fill("requests", wanted.slice(-LISTED).reverse().map((request) => element(
    "tr", "",
    cell(button(request.request_id.slice(0, 16), request.number, () => open(request))),
    cell(request.slo_class),
    cell(request.outcome, request.outcome === "met" ? "good" : "bad"),
    timed(request.ttft_ms, request.ttft_slo_ms),
    timed(request.tpot_ms, request.tpot_slo_ms),
    cell(`${request.input_tokens} + ${request.output_tokens}`),
    cell(request.tenant),
    cell(request.model),
  )));
}

function showSliders() {
  const choice = byId("fleet");
  const names = state.fleets.map((fleet) => fleet.name);
  if (names.join() !== [...choice.options].map((option) => option.value).join()) {
    choice.replaceChildren(...names.map((name) => new Option(name, name)));
  }
  choice.hidden = names.length < 2;
  const now = state.fleets.find((fleet) => fleet.name === choice.value)?.sliders;
  const spoken = now && `Now ${percent(now.prefill_share)} prefill-heavy and ${percent(now.decode_share)} decode-heavy, with a transfer cap of ${now.transfer_cap_tokens} tokens`;
  byId("sliders").setAttribute("aria-label", spoken ?? "No fleet yet");
  draw.sliders(state.samples, choice.value);
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim().replace(/[^!-~]/g, "?"));
  byId("key").value = "";
  refresh();
});
byId("pause").addEventListener("click", () => {
  paused = !paused;
  byId("pause").setAttribute("aria-pressed", paused);
  byId("pause").textContent = paused ? "Resume" : "Pause";
});
byId("only-misses").addEventListener("change", showRequests);
byId("fleet").addEventListener("change", showSliders);
byId("close").addEventListener("click", () => byId("detail").close());

// A fragment is never sent to a server. It is taken out of the address bar at once.
if (location.hash.startsWith("#key=")) {
  sessionStorage.setItem("key", location.hash.slice(5));
  history.replaceState(null, "", location.pathname);
}
for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((done) => setTimeout(done, 1000));
}
