// A row for each model of each split, so that a canary can be compared with the rest.

import { button, byId, element, keyed, percent, time } from "./dom.js";
import { searchFor } from "./requests.js";
import { fill } from "./updates.js";

export function showSplits({ splits }) {
  byId("rollouts").hidden = !splits.length;
  fill("splits", splits.map((each) => keyed(`${each.split} ${each.model}`, row(each))));
}

function row({ split, model, share, backends, live, requests, met, failed, ttft_ms, tpot_ms }) {
  const cell = (content, isBad = false) => element("td", isBad ? "bad" : "", content);
  return element(
    "tr", "",
    cell(split),
    cell(button(model, () => searchFor(`model:"${model}"`))),
    cell(`${+(100 * share).toPrecision(3)}%`),
    cell(backends, share > 0 && !backends),
    cell(live),
    cell(requests),
    cell(requests ? percent(met / requests) : "–", met < 0.9 * requests),
    cell(failed, failed > 0),
    cell(time(ttft_ms)),
    cell(time(tpot_ms)),
  );
}
