// The notice of what the user did: an error, and the present state of the backends that they drained or undrained.

import { byId, counted } from "./dom.js";
import { announce } from "./updates.js";

const MOST_FOLLOWED = 4;

// By name, when the user last acted on each.
const followed = new Map();

export const isFollowing = () => followed.size > 0;

export function report(problem) {
  announce("action-problem", problem);
  byId("action").hidden = !(problem || isFollowing());
}

export function follow(name) {
  followed.delete(name);
  followed.set(name, performance.now());
  if (followed.size > MOST_FOLLOWED) followed.delete(followed.keys().next().value);
  report("");
}

export function dismiss() {
  followed.clear();
  announce("action-result", "");
  report("");
}

// `state` was asked for at `askedAt`. It is null while the gateway does not answer.
export function showFollowed(state, askedAt) {
  const lines = [...followed].map(([name, actedAt]) => {
    if (!state) return `The state of ${name} is not known.`;
    if (askedAt < actedAt) return `Asking about ${name}.`;
    const backend = state.backends.find((each) => each.name === name);
    return `${name} ${backend ? presentState(backend, state.drains[name]) : "has been removed."}`;
  });
  announce("action-result", lines.join("\n"));
}

function presentState(backend, drain) {
  const down = backend.up ? "" : ` It is down: ${backend.problem ?? "not probed yet"}.`;
  if (!drain) return backend.up ? "is in service." : `is not drained.${down}`;
  if (!drain.draining) return `takes no new sessions, and still serves those that it has.${down}`;
  if (drain.empty && drain.ranks_in_use.length) {
    return `is drained and empty. Do not restart it yet, since that would also stop ${drain.ranks_in_use.join(", ")}.`;
  }
  if (drain.empty) return `is drained and empty.${down || " It is safe to restart it."}`;
  const reasons = [...new Set(drain.unmovable.map((stream) => stream.reason))].join("; ");
  return [
    `is draining${drain.streams ? `, with ${counted(drain.streams, "stream")} still on it` : ""}. Do not restart it yet.`,
    reasons && `What cannot move will end there: ${reasons}.`,
    drain.unknown_because && `It may have work that is not known here: ${drain.unknown_because}.`,
  ].filter(Boolean).join(" ") + down;
}

byId("dismiss").addEventListener("click", dismiss);
