// The server renders every page. This script submits the form and keeps #live current.

const OPTIONS = new Set(["arch", "device", "trials"]);
const PAIRS = new Set(["kernel", "stride", "padding", "dilation"]);

const live = () => document.getElementById("live");
const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
// A relative URL would inherit any user:password@ of the page's own, which fetch refuses.
const url = (path) => location.origin + path;

function showProblem(error) {
  const notice = document.getElementById("problem");
  notice.textContent = error.message;
  notice.hidden = false;
}

async function ask(method, path, body) {
  const headers = { "Content-Type": "application/json" };
  const response = await fetch(url(path), { method, headers, body });
  const answer = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(answer.detail ?? `The server answered ${response.status}.`);
  return answer;
}

function fieldValue(name, text) {
  const parts = text.split(name === "epilogue" ? /[\s,+]+/ : /[\s,x×]+/).filter(Boolean);
  if (name === "epilogue" || name === "widths" || (PAIRS.has(name) && parts.length > 1)) return parts;
  const range = name === "m" && text.match(/^(\d+)\s*\.\.\s*(\d+)$/);
  return range ? { min: range[1], max: range[2] } : text;
}

function jobRequest(form) {
  const request = { workload: {} };
  const data = new FormData(form);
  for (const [name, value] of data) {
    const text = value.trim();
    if (name === "force") request.force = true;
    else if (text && OPTIONS.has(name)) request[name] = text;
    else if (text) request.workload[name] = fieldValue(name, text);
  }
  if (data.has("json")) request.workload = JSON.parse(data.get("json"));
  return JSON.stringify(request);
}

function setUpForm(form) {
  const showFields = () => {
    for (const group of form.querySelectorAll("[data-ops]")) {
      group.hidden = group.disabled = !group.dataset.ops.split(" ").includes(form.elements.op.value);
    }
  };
  form.elements.op.addEventListener("change", showFields);
  addEventListener("pageshow", showFields);
  showFields();
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    try {
      const job = await ask("POST", "/v1/jobs", jobRequest(form));
      location.assign(`/ui/jobs/${job.id}`);
    } catch (error) {
      showProblem(error);
    }
  });
}

async function refresh() {
  let fresh = null;
  try {
    const response = await fetch(url(location.pathname + location.search));
    fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("live");
  } catch {
    // The notice below says so, and the caller tries again.
  }
  document.getElementById("offline").hidden = Boolean(fresh);
  // Replacing a link or a button between press and release would swallow the click.
  while (live().matches(":active")) await pause(100);
  if (fresh && !fresh.isEqualNode(live())) live().replaceWith(fresh);
  return Boolean(fresh);
}

async function followJob(path) {
  let isStale = false;
  const events = new EventSource(url(path));
  events.onmessage = events.onerror = () => (isStale = true);
  while (live().dataset.events) {
    await pause(400);
    if (document.hidden || !(isStale || events.readyState === EventSource.CLOSED)) continue;
    isStale = false;
    if (!(await refresh())) isStale = true;
  }
  events.close();
}

async function poll() {
  for (;;) {
    await pause(3000);
    if (!document.hidden) await refresh();
  }
}

document.addEventListener("click", (event) => {
  const path = event.target.dataset?.cancel;
  if (path) ask("DELETE", path).then(refresh, showProblem);
});
const form = document.getElementById("submit");
if (form) setUpForm(form);
if (live()?.dataset.events) followJob(live().dataset.events);
else if (live()?.hasAttribute("data-poll")) poll();
