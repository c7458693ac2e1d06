// The figures of the whole gateway: attainment, overload, caches, moves and the plots.

import { bar, button, byId, clock, element, keyed, listed, percent, time, total } from "./dom.js";
import * as plots from "./plots.js";
import { openRequest, searchFor } from "./requests.js";
import { fill, fillUnlessInUse, say } from "./updates.js";
import { because, causeName, moveName, whyCold } from "./words.js";

const draw = { scatter: plots.scatter((point) => openRequest(point.id, point.timestamp)), sliders: plots.sliders(), queue: plots.queue() };
const figure = (value, label, className = "") => element("li", "", element("b", className, value), element("span", "quiet", label));

export function showFigures(state) {
  fill("verdict", state.verdict.split("\n").map(verdictLine));
  const classes = Object.entries(state.attainment).sort();
  fill("attainment", classes.length ? classes.map(attainmentRow) : [element("p", "quiet", "No request has ended.")]);
  const ended = total(classes.map(([, { requests }]) => requests));
  say("plotted", `${state.points.length} of the last minute's ${ended}`);
  showOverload(state);
  showSessions(state);
  showMoves(state);
  showSliders(state);
  draw.scatter(state.points);
  draw.queue(state.samples);
}

// Where there are several models, a line begins with the name of one.
function verdictLine(line, place) {
  const [, model = "", words] = line.match(/^(?:(.*) — )?(.*)$/s);
  return keyed(model || place, element("p", "", element("b", "", model && `${model} — `), words));
}

function attainmentRow([name, { met, requests: all }]) {
  const share = met / all;
  return keyed(name, element("li", "", element("span", "", name), bar(share, share >= 0.9 ? "good" : "bad"), element("span", "", `${percent(share)} of ${all}`)));
}

function showOverload({ queue, live, late, oldest_wait_ms: oldest, refusals }) {
  fill("overload", [
    figure(queue, `waiting, of ${live} in all`),
    figure(late, late === 1 ? "past its TTFT" : "past their TTFT", late ? "bad" : ""),
    figure(time(oldest || null), "oldest wait"),
  ]);
  byId("refusals").className = total(refusals) ? "bad" : "quiet";
  say("refusals", `Refused in the last minute: ${listed(refusals, causeName) || "none"}.`);
}

function showSessions({ fleets, tokens, turns }) {
  const { new: _, warm = 0, ...cold } = turns;
  const later = warm + total(cold);
  const source = tokens.reported < tokens.input ? (tokens.reported ? ", partly predicted" : ", predicted") : "";
  const sessions = total(fleets.map((fleet) => fleet.sessions));
  fill("sessions", [
    figure(sessions, `${sessions === 1 ? "session" : "sessions"} in 5 minutes`),
    figure(tokens.input ? percent(tokens.cached / tokens.input) : "–", `of input cached${source}`),
    figure(`${total(cold)} of ${later}`, "later turns cold"),
  ]);
  say("turns", total(cold) ? `Why cold: ${listed(cold, whyCold)}.` : "");
}

function showMoves({ moves, move_counts: counts }) {
  const all = total(counts);
  const reasons = Object.entries(counts).sort((a, b) => b[1] - a[1]).map(([reason, count], place) => keyed(reason, element(
    "span", "", place ? ", " : "", button(moveName(reason), () => searchFor(`moved:${reason}`), "link"), ` (${count})`,
  )));
  fill("move-counts", all ? [new Text(`${all} in all: `), ...reasons, new Text(`. Shown here: ${moves.length}.`)] : [new Text("None.")]);
  const isCurrent = fillUnlessInUse("moves", moves.map((move) => keyed(`${move.time} ${move.request_id}`, element(
    "li", "",
    button(clock(move.time), () => openRequest(move.request_id, move.time)),
    ` ${move.source} → ${move.target}: `,
    element("span", move.reason === "failover" ? "bad" : "quiet", `${because(move.reason)}${move.tokens > 1 ? `, at token ${move.tokens}` : ""}`),
  ))));
  byId("moves-held").hidden = isCurrent;
}

function showSliders(state) {
  const choice = byId("fleet");
  const names = state.fleets.map((fleet) => fleet.name);
  if (names.join() !== [...choice.options].map((option) => option.value).join()) {
    choice.replaceChildren(...names.map((name) => new Option(name, name)));
  }
  choice.hidden = names.length < 2;
  choice.onchange = () => showSliders(state);
  const now = state.fleets.find((fleet) => fleet.name === choice.value)?.sliders;
  const spoken = now && `Now ${percent(now.prefill_share)} prefill-heavy and ${percent(now.decode_share)} decode-heavy, with a transfer cap of ${now.transfer_cap_tokens ?? "any number of"} tokens`;
  byId("sliders").setAttribute("aria-label", spoken ?? "No fleet yet");
  draw.sliders(state.samples, choice.value);
}
