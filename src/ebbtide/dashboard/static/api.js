// The token lasts as long as the tab, and leaves it only in the Authorization header.

const KEY = "ebbtide token";
const PATIENCE_MS = 10_000;

export const token = {
  get: () => sessionStorage.getItem(KEY),
  set: (text) => sessionStorage.setItem(KEY, text.trim()),
  forget: () => sessionStorage.removeItem(KEY),
};

const failure = (message, status) => Object.assign(new Error(message), { status });

export async function call(path, body) {
  if (!/^[!-~]+$/.test(token.get() ?? "")) throw failure("that is not a token", 401);
  const response = await fetch(`api/${path}`, {
    headers: { Authorization: `Bearer ${token.get()}` },
    signal: AbortSignal.timeout(PATIENCE_MS),
    ...(body && { method: "POST", body: JSON.stringify(body) }),
  }).catch(() => {
    throw failure("the dashboard's server does not answer", 0);
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({ error: `HTTP ${response.status}` }));
  throw failure(error, response.status);
}
