// The service's routes. The token stays in this browser, and travels only in a header.

const TOKEN_KEY = "tailwatch-token";

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const storedToken = () => sessionStorage.getItem(TOKEN_KEY) ?? localStorage.getItem(TOKEN_KEY);

export function forgetToken() {
  sessionStorage.removeItem(TOKEN_KEY);
  localStorage.removeItem(TOKEN_KEY);
}

export function keepToken(token, beyondThisTab) {
  forgetToken();
  (beyondThisTab ? localStorage : sessionStorage).setItem(TOKEN_KEY, token);
}

export async function send(method, path, body) {
  const headers = body ? { "Content-Type": "application/json" } : {};
  // A header holds bytes, and the service compares them as UTF-8.
  if (storedToken())
    headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(storedToken()))}`;
  let response;
  try {
    // Relative, so that the page also works under a proxy's sub-path.
    response = await fetch(`api/v1/${path}`, {
      method,
      headers,
      body: body && JSON.stringify(body),
      cache: "no-store",
    });
  } catch {
    throw new ApiError(0, "Tailwatch cannot be reached.");
  }
  const answer = await response.json().catch(() => null);
  if (response.ok && answer) return answer;
  throw new ApiError(response.status, answer?.detail ?? `Tailwatch answered ${response.status}.`);
}

export function get(path, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return send("GET", search ? `${path}?${search}` : path);
}
