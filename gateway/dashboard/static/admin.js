// Calls the admin routes, with a key that lasts as long as the tab.

export const key = () => sessionStorage.getItem("key");
export const setKey = (text) => sessionStorage.setItem("key", text.trim().replace(/[^!-~]/g, "?"));

// Never throws. Without `ok`, `problem` says why.
export async function admin(path, method = "GET", used = key()) {
  try {
    const headers = { authorization: `Bearer ${used}` };
    const response = await fetch(`admin/${path}`, { method, headers, cache: "no-store", signal: AbortSignal.timeout(5000) });
    const body = await response.json();
    if (response.status === 401 && used === key()) sessionStorage.removeItem("key");
    return { ok: response.ok, status: response.status, body, problem: response.ok ? "" : body.error.message };
  } catch {
    return { ok: false, problem: "The gateway does not answer." };
  }
}

// A browser escapes " < > and ` in an address but not %, and a program escapes more. So each reading is tried.
export async function keyInAddress(written) {
  const unescaped = (codes) => written.replace(codes, (code) => String.fromCharCode(parseInt(code.slice(1), 16)));
  const readings = [...new Set([unescaped(/%(22|3C|3E|60)/g), unescaped(/%[2-7][0-9A-F]/gi), written])];
  for (const reading of readings.slice(0, -1)) {
    if ((await admin("status", "GET", reading)).status !== 401) return reading;
  }
  return readings.at(-1);
}
