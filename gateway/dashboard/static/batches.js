// A bar for each batch that has not ended.

import { bar, byId, clock, element, keyed } from "./dom.js";
import { fill, say } from "./updates.js";

const HELD_BY = {
  key_not_valid: "its key is no longer valid",
  rate_limit_exceeded: "its tenant is at a limit",
  no_backend: "no backend can serve it",
  model_not_found: "its model is not served",
};

export function showBatches({ batches }) {
  byId("batch-work").hidden = !batches;
  if (!batches) return;
  const { unfinished, shown } = batches;
  const some = shown.length < unfinished ? `; the ${shown.length} that are due first are shown` : "";
  say("batch-count", `${unfinished || "none"} unfinished${some}`);
  byId("batch-store").hidden = !batches.is_failing;
  fill("batches", shown.map((batch) => keyed(batch.id, row(batch))));
}

function row({ id, tenant, status, total, completed, failed, expires_at, held_by }) {
  const stage = status === "in_progress" ? "" : `${status}, `;
  const done = total ? `${completed + failed} of ${total}${failed ? ` (${failed} failed)` : ""}, ` : "";
  const held = held_by ? `; waits: ${HELD_BY[held_by] ?? held_by.replaceAll("_", " ")}` : "";
  return element(
    "li", "",
    element("span", "", `${tenant}: ${id}`),
    bar(total ? (completed + failed) / total : 0, held_by ? "bad" : "good"),
    element("span", held_by ? "bad" : "", `${stage}${done}due ${clock(expires_at)}${held}`),
  );
}
