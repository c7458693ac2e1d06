// The search for requests, and its table.

import { admin } from "./admin.js";
import { showDetail } from "./detail.js";
import { button, byId, clock, counted, element, keyed, listed, time, total } from "./dom.js";
import { report } from "./notice.js";
import { fill, fillUnlessInUse, say } from "./updates.js";
import { backendsOf, causeName, colourOf, resultName, resultOf } from "./words.js";

const AROUND_SECONDS = 300;

// As it was when it was last submitted, so that half a word or half a time is never sent.
let wanted = {};
// The last row of each newer page.
let cursors = [];
let lastRow = null;
// Why the form cannot be sent, and whether the user has asked for something that is not shown yet.
let mistake = "";
let isNew = false;
let askAgain = null;

export const onSearch = (callback) => (askAgain = callback);

export function searchParameters() {
  const cursor = cursors.at(-1);
  return new URLSearchParams({ ...wanted, ...(cursor && { before: cursor.timestamp, before_number: cursor.number }) });
}

// A time with no day is the latest such time. A day with no time is all of it.
function period(day, around) {
  if (!around) {
    return day ? { since: new Date(`${day}T00:00`) / 1000, until: new Date(`${day}T24:00`) / 1000 } : {};
  }
  const moment = day ? new Date(`${day}T00:00`) : new Date();
  moment.setHours(...around.split(":"), 0, 0);
  if (!day && moment / 1000 - AROUND_SECONDS > Date.now() / 1000) moment.setDate(moment.getDate() - 1);
  return { since: moment / 1000 - AROUND_SECONDS, until: moment / 1000 + AROUND_SECONDS };
}

function submit() {
  const [text, results] = [byId("text").value.trim(), byId("results").value];
  mistake = !byId("day").validity.valid ? "The day is not complete, or its year is not between 1971 and 9999."
    : !byId("around").validity.valid ? "The time of day is not complete." : "";
  wanted = mistake ? {} : { ...(text && { text }), ...(results && { results }), ...period(byId("day").value, byId("around").value) };
  turnTo([]);
}

function turnTo(rows) {
  [cursors, isNew] = [rows, true];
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
  else report(problem || `Request ${id} is no longer remembered.`);
}

export function showRequests(state) {
  const { recent, found, trace_ui: traceUi } = state;
  if (mistake) return showSearchProblem(mistake);
  // Its button is to have the keyboard back.
  if (byId("detail").open) return;
  showMemory(state);
  const rows = recent.map((request) => row(request, () => showDetail(request, traceUi, searchFor)));
  if (isNew) clearResults();
  isNew = false;
  byId("requests-held").hidden = fillUnlessInUse("requests", rows);
  if (!byId("requests-held").hidden) return;
  const all = total(found.results);
  byId("found").className = "";
  say("found", summary(found, all));
  lastRow = recent.at(-1);
  const newer = all - found.from_here;
  say("page", recent.length ? `${newer + 1} to ${newer + recent.length} of ${all}` : "");
  byId("newer").disabled = !cursors.length;
  byId("older").disabled = found.from_here <= recent.length;
}

function summary(found, all) {
  const when = "since" in wanted ? ` between ${clock(wanted.since)} and ${clock(wanted.until)}` : "";
  return [
    all ? `Found ${all}${when}: ${listed(found.results, resultName)}.` : `Found none${when}.`,
    total(found.causes) && `Why: ${listed(found.causes, causeName)}.`,
    all && !found.is_exact && "No name is exactly that, so part of a name was taken.",
    found.put_aside && `Not shown: ${counted(found.put_aside, "request")} with a name that only contains it. To see all, end the word with *.`,
  ].filter(Boolean).join(" ");
}

function showMemory({ complete_since: complete, losses, replicas }) {
  const since = Math.max(...Object.values(complete));
  const chosen = wanted.results?.split(",") ?? Object.keys(complete);
  const forgotten = chosen.some((result) => wanted.since < complete[result]);
  const mayBeLost = wanted.text && !("since" in wanted) && losses.length;
  const silent = replicas.all - replicas.answered;
  const misses = complete.missed < since ? `, and every miss since ${clock(complete.missed)}` : "";
  byId("memory").className = forgotten || mayBeLost || silent ? "bad" : "quiet";
  say("memory", [
    losses.length && whatWasLost(losses),
    silent && `The requests of ${counted(silent, "replica")} that did not answer are left out.`,
    `Every ${silent ? "other " : ""}request since ${clock(since)} is remembered${misses}. For earlier ones, read the request log.`,
    `Times are in ${Intl.DateTimeFormat().resolvedOptions().timeZone}.`,
  ].filter(Boolean).join(" "));
}

export function whatWasLost(losses) {
  const last = clock(losses.at(-1));
  if (losses.length === 1) return `A replica stopped or went silent at ${last}, and its requests are lost.`;
  return `Replicas have stopped or gone silent, the last at ${last}, and their requests are lost.`;
}

// The answer to a new question replaces even what is selected.
function clearResults() {
  for (const id of ["found", "page", "requests"]) fill(id, []);
}

export function showSearchProblem(problem) {
  if (byId("found").textContent !== problem) clearResults();
  byId("found").className = "bad";
  say("found", problem);
  byId("newer").disabled = byId("older").disabled = byId("requests-held").hidden = true;
}

function row(request, open) {
  const cell = (text, className = "") => element("td", className, text);
  const timed = (value, slo) => cell(time(value), slo && value > slo ? "bad" : "");
  const why = request.cause ?? request.error_code;
  const stage = request.result === "running" && request.phases.at(-1)?.name;
  const opens = button(clock(request.timestamp), open);
  opens.setAttribute("aria-label", `${clock(request.timestamp)}, request ${request.request_id}`);
  return keyed(`${request.replica} ${request.number}`, element(
    "tr", "",
    cell(opens),
    cell(resultOf(request) + (stage ? `: ${stage}` : ""), colourOf(request)),
    cell(why ? causeName(why) : ""),
    cell(request.user ?? request.key ?? ""),
    cell(request.tenant),
    cell(request.model || (request.requested_model ?? "")),
    cell(request.slo_class),
    timed(request.ttft_ms, request.ttft_slo_ms),
    // The pace of a running answer is not final.
    timed(request.tpot_ms, !stage && request.tpot_slo_ms),
    cell(request.input_tokens ? `${request.input_tokens} + ${request.output_tokens}` : "–"),
    cell(backendsOf(request).join(" → ")),
    cell(request.request_id, "quiet"),
  ));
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
