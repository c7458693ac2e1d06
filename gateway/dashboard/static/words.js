// The gateway's names for things, in plain words. A name that is not here is shown as it is.

// A short name, and what happened.
const CAUSES = {
  intake: ["intake", "Uploading its prompt, or counting the tokens, took the time."],
  capacity: ["capacity", "It was turned away, because no backend could take it in time."],
  no_backend: ["no backend", "No backend was up and in service for its model."],
  gateway: ["the gateway", "The gateway itself was out of open files, was stopping, or failed."],
  tight_slo: ["too tight an SLO", "Its SLO is so tight that even an idle backend would have missed it."],
  queue: ["the queue", "It waited in the queue, because other requests were ahead of it."],
  gate: ["the gate", "It waited at the gate: its prefill would have made running streams miss their TPOT."],
  room: ["no room", "It waited in the queue, because no backend had the KV or a sequence free."],
  warm_contexts: ["warm sessions", "It waited, because its prefill would have evicted sessions that were about to return."],
  cold_cache: ["a cold cache", "The cache was cold, so its session's context had to be computed again."],
  long_prompt: ["a long prompt", "Its prompt is so long that even an idle backend would have been late."],
  slow_backend: ["a slow backend", "Its backend was busy or slow."],
  move: ["a move", "It paused to move from one backend to another."],
  backend_fault: ["a backend's fault", "A backend failed or went silent."],
  slow_reader: ["a slow client", "Its client did not keep up with the answer."],
};

const ERRORS = {
  overloaded: "overload",
  queue_timeout: "queue time-out",
  rate_limit_exceeded: "a key's or tenant's limit",
};

const COLD = {
  new: "first turn",
  evicted: "evicted",
  elsewhere: "cached on another backend",
  backend_gone: "its backend had gone",
};

const MOVES = { kv_pressure: "KV pressure", tpot_slack: "low TPOT slack", gave_way: "gave way" };

const PHASES = {
  upload: "Its body was received and checked.",
  pull: "Its cached prefix was fetched from another backend.",
  slices: "Its prompt was computed a part at a time, so that other requests could go between.",
  "hand-off": "After its prefill, its KV went to the backend that was to write the answer.",
  migration: "It moved in mid-answer.",
  failover: "Its context was computed again on another backend.",
};

const REASONS = {
  least_slack: "it had the least time to spare of those that a backend could take",
  cold_turn: "it was next among the late turns whose context is not cached",
  cache_aware: "it went at once to the best backend for its prefix",
  demoted: "it could no longer meet its TTFT, so it went behind those that could",
  waited_longest: "it had waited as long as any request may",
  batch: "batch work goes when nothing else waits",
  least_loaded: "it went at once to the least-loaded backend",
  length_aware: "this backend could meet its TTFT",
  infeasible: "no backend could meet its TTFT",
  failover: "its backend failed",
  drain: "its backend was drained",
  kv_pressure: "its backend was running out of KV",
  gave_way: "it is batch work, and other requests needed its room",
  tpot_slack: "it was running out of TPOT slack",
  "hand-off": "it was handed off after its prefill",
  least_cost: "this decoder had the shortest wait and step",
  step_too_slow: "steps with a prefill in them are too slow for its TPOT here",
  step_fits_tpot: "even a full step here fits its TPOT",
  decode_heavy: "this backend is decode-heavy",
  prefix_reused: "its prefix is cached here",
  session: "its session will come back to this context",
  request_features: "it has a feature that cannot go on from another backend",
  single_backend: "there is only one backend",
  no_connector: "this backend has no KV connector",
  no_link: "no backend can take KV from this one",
  no_room: "no decoder had room in time",
  no_lease: "the backend did not offer its KV",
  slow_link: "the transfer would cost more than it gains",
  transfer_cap: "too much KV was in transfer",
  foreign_load: "most of the fleet's load bypasses the gateway",
  sliced: "its prefill went in slices",
  pinned: "the policy never hands off",
  policy: "the policy always does",
};

const lookUp = (words, name) => (Object.hasOwn(words, name) ? words[name] : undefined);
const inWords = (words) => (name) => lookUp(words, name) ?? String(name).replaceAll("_", " ");

export const because = inWords(REASONS);
export const whyCold = inWords(COLD);
export const moveName = inWords(MOVES);
export const causeName = (name) => lookUp(CAUSES, name)?.[0] ?? inWords(ERRORS)(name);
export const causeSentence = (name) => lookUp(CAUSES, name)?.[1] ?? `The cause was ${causeName(name)}.`;
export const phaseSentence = (name) => lookUp(PHASES, name);
export const resultName = (name) => (name === "left" ? "not counted" : name);

// One that still runs has no `legs` yet.
export const backendsOf = ({ legs, phases }) =>
  (legs.length ? legs : phases.map((phase) => phase.backend).filter(Boolean)).filter((name, place, all) => name !== all[place - 1]);

export function resultOf({ result, status }) {
  if (status === 499) return result === "missed" ? "hung up late" : "hung up";
  return result !== "left" ? result : status < 400 ? "served" : `error ${status}`;
}

export const colourOf = ({ result }) => ({ met: "good", running: "decode", left: "quiet" })[result] ?? "bad";
