// Reads /admin/dashboard once a second, and says so whenever what is shown is old or partial.

import { admin, key, setKey } from "./admin.js";
import { showBackends } from "./backends.js";
import { byId, clock, say } from "./dom.js";
import { showFigures } from "./figures.js";
import { onSearch, searchFor, searchParameters, showRequests, showSearchProblem } from "./requests.js";

const STALE_AFTER_MS = 4000;
const main = document.querySelector("main");

let state = null;
let shownAt = 0;
let problem = "";
let paused = false;
let asked = 0;

// While the page is paused, only the part that its user acts on is shown anew.
async function refresh(whilePaused = () => {}) {
  if (!key()) return showNotices();
  const turn = ++asked;
  let answer = await admin(`dashboard?${searchParameters()}`);
  const refusal = answer.status === 400 && answer.problem;
  // A search that is refused must not stop the rest of the page.
  if (refusal) answer = await admin("dashboard");
  // A button that is replaced while it is held down would lose its click.
  if (turn !== asked || main.querySelector("ul button:active, td button:active")) return;
  problem = answer.problem;
  if (answer.ok && paused) whilePaused(answer.body);
  else if (answer.ok) show(answer.body);
  if (refusal) showSearchProblem(refusal);
  showNotices();
}

function show(news) {
  [state, shownAt] = [news, Date.now()];
  main.hidden = false;
  const { answered } = state.replicas;
  say("about", `Policy ${state.policy}` + (answered > 1 ? `, ${answered} replicas together` : ""));
  byId("emulated").hidden = !state.backends.some((backend) => backend.emulated);
  showFigures(state);
  showCards(state);
  showRequests(state);
}

const showCards = (news) => showBackends(news, () => refresh(showCards));

function whatIsMissing() {
  const { answered, all } = state.replicas;
  const redis = state.state_degraded ? "Redis cannot be used, so this replica schedules alone. " : "";
  return redis + (answered < all ? `Only ${answered} of ${all} replicas answered. The others' requests are left out.` : "");
}

function showNotices() {
  if (!key()) {
    state = null;
    setPaused(false);
    byId("detail").close();
  }
  byId("sign-in").hidden = Boolean(state || (key() && !problem));
  main.hidden = byId("controls").hidden = !state;
  const silent = !paused && Date.now() - shownAt > STALE_AFTER_MS ? "No news has come." : "";
  const stale = state && (problem || silent);
  const held = stale || (state && paused && "Paused.");
  main.classList.toggle("stale", Boolean(stale));
  say("problem", held ? `${held} This is how it was at ${clock(state.time)}.` : state ? whatIsMissing() : problem);
  byId("problem").hidden = !byId("problem").textContent;
}

function setPaused(value) {
  paused = value;
  byId("pause").setAttribute("aria-pressed", paused);
  say("pause", paused ? "Resume" : "Pause");
}

function signIn(text) {
  setKey(text);
  setPaused(false);
  refresh();
}

// A fragment is never sent to a server. It is taken out of the address bar at once.
function takeKeyFromAddress() {
  if (!location.hash.startsWith("#key=")) return;
  signIn(location.hash.slice(5));
  history.replaceState(null, "", location.pathname);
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
  if (!document.hidden && !paused) await refresh();
  await new Promise((done) => setTimeout(done, 1000));
}
