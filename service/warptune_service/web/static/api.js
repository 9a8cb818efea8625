// Requests to the server. What they throw is fit to show, and has `isOutage` if the fault may pass.

const PATIENCE_MS = 120_000;

// Resolves when the server next answers any request.
export const serverIsBack = () => new Promise((resolve) => document.addEventListener("answered", resolve, { once: true }));

export async function ask(path, { method, body, patience = PATIENCE_MS } = {}) {
  let response, text;
  try {
    // A relative URL would inherit any user:password@ of the page's own, which fetch refuses.
    response = await fetch(location.origin + path, { method, body, signal: AbortSignal.timeout(patience) });
    text = await response.text();
  } catch {
    throw Object.assign(new Error("The server is not answering."), { isOutage: true });
  }
  const isOutage = [502, 503, 504].includes(response.status);
  if (!isOutage) document.dispatchEvent(new Event("answered"));
  if (response.ok) return text;
  // A proxy's refusal is neither our problem document nor our page.
  const isProblem = response.headers.get("Content-Type") === "application/problem+json";
  const problem = isProblem ? JSON.parse(text) : { detail: parsePage(text).getElementById("cause")?.textContent };
  const message = problem.detail ?? `The server answered ${response.status} ${response.statusText}.`;
  throw Object.assign(new Error(message), { errors: problem.errors, isOutage });
}

export const parsePage = (text) => new DOMParser().parseFromString(text, "text/html");
