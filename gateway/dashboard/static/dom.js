// Everything is built from text nodes, so no name or id can become markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

export const button = (label, onclick, className = "") => Object.assign(element("button", className, label), { onclick });

// Says which thing an element stands for, from one refresh to the next.
export function keyed(key, made) {
  made.dataset.key = key;
  return made;
}

export function bar(share, className, offset = 0) {
  const filled = element("div", "");
  filled.style.width = `${100 * Math.min(share, 1)}%`;
  filled.style.marginLeft = `${100 * offset}%`;
  return element("div", `bar ${className}`, filled);
}

export const counted = (count, thing) => `${count} ${thing}${count === 1 ? "" : "s"}`;

// Rounded down, so that 89.6% does not read as a target of 90% met.
export const percent = (share) => `${Math.floor(100 * share + 1e-9)}%`;

export function time(ms) {
  if (ms === null || ms === undefined) return "–";
  return ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(1)} s`;
}

// In the browser's time zone, with the day unless it is today.
export function clock(seconds) {
  const moment = new Date(seconds * 1000);
  const isToday = moment.toDateString() === new Date().toDateString();
  return (isToday ? "" : moment.toDateString().slice(4, 11)) + moment.toTimeString().slice(0, 8);
}

export const total = (counts) => Object.values(counts).reduce((sum, count) => sum + count, 0);

// As in "the queue (12), a cold cache (3)", the most frequent first.
export const listed = (counts, word) =>
  Object.entries(counts).sort((a, b) => b[1] - a[1]).map(([name, count]) => `${word(name)} (${count})`).join(", ");
