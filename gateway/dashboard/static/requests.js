// The search for requests, and its table.

import { admin } from "./admin.js";
import { showDetail } from "./detail.js";
import { button, byId, clock, element, fill, listed, report, say, time, total } from "./dom.js";
import { causeName, colourOf, resultName, resultOf } from "./words.js";

const AROUND_SECONDS = 300;
const DAY_SECONDS = 86400;

// As it was when it was last submitted, so that half a word or half a time is never sent.
let wanted = {};
// The last row of each newer page.
let cursors = [];
let lastRow = null;
let askAgain = null;

export const onSearch = (callback) => (askAgain = callback);

export function searchParameters() {
  const cursor = cursors.at(-1);
  return new URLSearchParams({ ...wanted, ...(cursor && { before: cursor.timestamp, before_number: cursor.number }) });
}

// A time with no day is the latest such time. A day with no time is all of it.
function period(day, around) {
  if (!around) {
    const since = new Date(`${day}T00:00`) / 1000;
    return since > 0 ? { since, until: since + DAY_SECONDS } : {};
  }
  const moment = day ? new Date(`${day}T00:00`) : new Date();
  moment.setHours(...around.split(":"), 0, 0);
  if (!day && moment / 1000 - AROUND_SECONDS > Date.now() / 1000) moment.setDate(moment.getDate() - 1);
  return { since: moment / 1000 - AROUND_SECONDS, until: moment / 1000 + AROUND_SECONDS };
}

function submit() {
  const [text, results] = [byId("text").value.trim(), byId("results").value];
  wanted = { ...(text && { text }), ...(results && { results }), ...period(byId("day").value, byId("around").value) };
  turnTo([]);
}

function turnTo(rows) {
  cursors = rows;
  askAgain();
}

export function searchFor(text) {
  if (text) {
    byId("search").reset();
    byId("text").value = text;
    submit();
  }
  byId("search").scrollIntoView();
  byId("text").focus({ preventScroll: true });
}

// The time tells apart requests to which a client gave the same id.
export async function openRequest(id, alive) {
  const { ok, body, problem } = await admin(`dashboard?${new URLSearchParams({ text: id, since: alive - 0.01, until: alive + 0.01 })}`);
  const request = ok && body.recent.find((row) => row.request_id === id);
  if (request) showDetail(request, body.trace_ui, searchFor);
  else report(problem || `Request ${id} is no longer remembered.`, true);
}

export function showRequests({ recent, found, complete_since: complete, trace_ui: traceUi }) {
  // Its button is to have the keyboard back.
  if (byId("detail").open) return;
  const all = total(found.results);
  const when = "since" in wanted ? ` between ${clock(wanted.since)} and ${clock(wanted.until)}` : "";
  const causes = total(found.causes) ? ` Why: ${listed(found.causes, causeName)}.` : "";
  byId("found").className = "";
  say("found", all ? `Found ${all}${when}: ${listed(found.results, resultName)}.${causes}` : `Found none${when}.`);
  fill("requests", recent.map((request) => row(request, () => showDetail(request, traceUi, searchFor))));
  lastRow = recent.at(-1);
  const newer = all - found.from_here;
  say("page", recent.length ? `${newer + 1} to ${newer + recent.length} of ${all}` : "");
  byId("newer").disabled = !cursors.length;
  byId("older").disabled = found.from_here <= recent.length;
  showMemory(complete);
}

function showMemory(complete) {
  const since = Math.max(...Object.values(complete));
  const chosen = wanted.results?.split(",") ?? Object.keys(complete);
  const forgotten = chosen.some((result) => wanted.since < complete[result]);
  const misses = complete.missed < since ? `, and every miss since ${clock(complete.missed)}` : "";
  const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  byId("memory").className = forgotten ? "bad" : "quiet";
  say("memory", `Every request since ${clock(since)} is remembered${misses}. For earlier ones, read the request log. Times are in ${zone}.`);
}

export function showSearchProblem(problem) {
  byId("found").className = "bad";
  say("found", problem);
  say("page", "");
  fill("requests", []);
}

function row(request, open) {
  const cell = (text, className = "") => element("td", className, text);
  const timed = (value, slo) => cell(time(value), slo && value > slo ? "bad" : "");
  const why = request.cause ?? request.error_code;
  const stage = request.result === "running" && request.phases.at(-1)?.name;
  const opens = button(clock(request.timestamp), `${request.replica} ${request.number}`, open);
  opens.setAttribute("aria-label", `${clock(request.timestamp)}, request ${request.request_id}`);
  return element(
    "tr", "",
    cell(opens),
    cell(resultOf(request) + (stage ? `: ${stage}` : ""), colourOf(request)),
    cell(why ? causeName(why) : ""),
    cell(request.user ?? request.key ?? ""),
    cell(request.tenant),
    cell(request.slo_class),
    timed(request.ttft_ms, request.ttft_slo_ms),
    // The pace of a running answer is not final.
    timed(request.tpot_ms, !stage && request.tpot_slo_ms),
    cell(request.input_tokens ? `${request.input_tokens} + ${request.output_tokens}` : "–"),
    cell(request.request_id, "quiet"),
  );
}

byId("search").addEventListener("submit", (event) => {
  event.preventDefault();
  submit();
});
byId("search").addEventListener("change", submit);
// The fields are still filled while this event runs.
byId("search").addEventListener("reset", () => setTimeout(submit));
byId("older").addEventListener("click", () => cursors.at(-1) !== lastRow && turnTo([...cursors, lastRow]));
byId("newer").addEventListener("click", () => turnTo(cursors.slice(0, -1)));
