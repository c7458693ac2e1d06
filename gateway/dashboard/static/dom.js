// Everything is built from text nodes, so no name or id can become markup.

export const byId = (id) => document.getElementById(id);

// Left alone when it is the same, so that a selection stays and a screen reader does not repeat it.
export function say(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

export function button(label, name, onClick) {
  const made = element("button", "", label);
  made.dataset.name = name;
  made.addEventListener("click", onClick);
  return made;
}

export function bar(share, className, offset = 0) {
  const filled = element("div", "");
  filled.style.width = `${100 * Math.min(share, 1)}%`;
  filled.style.marginLeft = `${100 * offset}%`;
  return element("div", `bar ${className}`, filled);
}

// The keyboard's place survives each refresh.
export function fill(id, children) {
  const list = byId(id);
  const focused = list.contains(document.activeElement) && document.activeElement.dataset.name;
  list.replaceChildren(...children);
  const buttons = focused ? [...list.querySelectorAll("button")] : [];
  (buttons.find((each) => each.dataset.name === focused) ?? buttons[0])?.focus({ preventScroll: true });
}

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

// The result of what the user did. It stays in view until it is dismissed.
export function report(text, isBad) {
  byId("action").hidden = false;
  byId("action").classList.toggle("bad", isBad);
  byId("action-result").textContent = text;
}
byId("dismiss").addEventListener("click", () => (byId("action").hidden = true));
