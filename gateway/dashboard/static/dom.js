// Everything is built from text nodes, so no name or id can become markup.

export const byId = (id) => document.getElementById(id);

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

export const percent = (share) => `${Math.round(100 * share)}%`;

export function time(ms) {
  if (ms === null || ms === undefined) return "–";
  return ms < 1000 ? `${ms.toFixed(ms < 10 ? 1 : 0)} ms` : `${(ms / 1000).toFixed(1)} s`;
}
