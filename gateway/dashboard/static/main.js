// Reads /admin/dashboard once a second, and says so whenever what is shown is old or partial.

import { admin, key, keyInAddress, setKey } from "./admin.js";
import { showBackends } from "./backends.js";
import { showBatches } from "./batches.js";
import { byId, clock } from "./dom.js";
import { showFigures } from "./figures.js";
import { dismiss, isFollowing, showFollowed } from "./notice.js";
import { onSearch, searchFor, searchParameters, showRequests, showSearchProblem, whatWasLost } from "./requests.js";
import { showSplits } from "./splits.js";
import { announce, say } from "./updates.js";

const STALE_AFTER_MS = 4000;
const FIGURES_COVER_SECONDS = 60;
const main = document.querySelector("main");

let state = null;
let shownAt = 0;
let problem = "";
let paused = false;
let asked = 0;
// The last answer, shown or not, and when it was asked for.
let latest = { state: null, askedAt: 0 };
// While the page is paused, only the parts that its user acts on are shown anew.
const actedOn = new Set();

async function refresh(part) {
  if (!key()) return showNotices();
  if (part) actedOn.add(part);
  const [turn, askedAt] = [++asked, performance.now()];
  let answer = await admin(`dashboard?${searchParameters()}`);
  const refusal = answer.status === 400 && answer.problem;
  // A search that is refused must not stop the rest of the page.
  if (refusal) answer = await admin("dashboard");
  if (turn !== asked) return;
  latest = { state: answer.ok ? answer.body : null, askedAt };
  // A row that moves under a pressed button would lose its click, or get the wrong selection.
  if (main.querySelector("#requests:active, ul button:active")) return;
  problem = answer.problem;
  if (answer.ok) {
    if (!paused) show(answer.body);
    const parts = paused ? actedOn : [showRequests];
    for (const each of parts) each === showRequests && refusal ? showSearchProblem(refusal) : each(answer.body);
    actedOn.clear();
  }
  showNotices();
}

function show(news) {
  [state, shownAt] = [news, Date.now()];
  main.hidden = false;
  const { answered } = state.replicas;
  const model = state.models.length === 1 ? `Model ${state.models[0]}, policy` : "Policy";
  say("about", `${model} ${state.policy}` + (answered > 1 ? `, ${answered} replicas together` : ""));
  byId("emulated").hidden = !state.backends.some((backend) => backend.emulated);
  showFigures(state);
  say("auto-slos", state.fleets.filter((fleet) => fleet.auto_slo).map(autoSlo).join(" "));
  showSplits(state);
  showCards(state);
  showBatches(state);
}

function autoSlo({ name, auto_slo: slo }) {
  const [ttft, more, tpot] = [slo.ttft_ms, slo.ttft_per_1k_ms, slo.tpot_ms].map(Math.round);
  const where = state.fleets.length > 1 ? ` on ${name}` : "";
  return `An automatic SLO${where} is a TTFT of ${ttft} ms plus ${more} ms for each 1,000 new tokens, and a TPOT of ${tpot} ms.`;
}

const showCards = (news) => showBackends(news, () => refresh(showCards));

function whatIsMissing() {
  const { answered, all } = state.replicas;
  const redis = state.state_degraded ? "Redis cannot be used, so this replica schedules alone. " : "";
  const losses = state.losses.filter((when) => state.time - when < FIGURES_COVER_SECONDS);
  const lost = losses.length ? `${whatWasLost(losses)} The last minute's figures leave them out. ` : "";
  return redis + lost + (answered < all ? `Only ${answered} of ${all} replicas answered. The others' requests are left out.` : "");
}

function showNotices() {
  if (!key()) {
    state = null;
    setPaused(false);
    byId("detail").close();
    dismiss();
  }
  byId("sign-in").hidden = Boolean(state || (key() && !problem));
  main.hidden = byId("controls").hidden = !state;
  const silent = !paused && Date.now() - shownAt > STALE_AFTER_MS ? "No news has come." : "";
  const stale = state && (problem || silent);
  const held = stale || (state && paused && "Paused.");
  main.classList.toggle("stale", Boolean(stale));
  announce("problem", held ? `${held} This is how it was at ${clock(state.time)}.` : state ? whatIsMissing() : problem);
  byId("problem").hidden = !byId("problem").textContent;
  showFollowed(performance.now() - latest.askedAt < STALE_AFTER_MS ? latest.state : null, latest.askedAt);
}

function setPaused(value) {
  paused = value;
  byId("pause").setAttribute("aria-pressed", paused);
  announce("pause", paused ? "Resume" : "Pause");
}

function signIn(text) {
  setKey(text);
  setPaused(false);
  refresh();
}

// A fragment is never sent to a server. It is taken out of the address bar at once.
async function takeKeyFromAddress() {
  if (!location.hash.startsWith("#key=")) return;
  const written = location.hash.slice(5);
  history.replaceState(null, "", location.pathname);
  signIn(await keyInAddress(written));
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  signIn(byId("key").value);
  byId("key").value = "";
});
byId("pause").addEventListener("click", () => {
  setPaused(!paused);
  if (paused) showNotices();
  else refresh();
});
byId("find").addEventListener("click", () => searchFor());
onSearch(() => refresh(showRequests));
addEventListener("hashchange", takeKeyFromAddress);
takeKeyFromAddress();
setInterval(showNotices, 500);
for (;;) {
  if (!document.hidden && (!paused || isFollowing())) await refresh();
  await new Promise((done) => setTimeout(done, 1000));
}
