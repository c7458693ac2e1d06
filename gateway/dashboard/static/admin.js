// Calls the admin routes, with a key that lasts as long as the tab.

export const key = () => sessionStorage.getItem("key");
export const setKey = (text) => sessionStorage.setItem("key", text.trim().replace(/[^!-~]/g, "?"));

// Never throws. Without `ok`, `problem` says why.
export async function admin(path, method = "GET") {
  const used = key();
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
