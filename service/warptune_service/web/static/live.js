// The server renders every page. This script keeps #live current.
// It polls, as a browser has six connections to a server, and an event stream would hold one for each tab.

import { ask, parsePage, serverIsBack } from "./api.js";

const SOURCE_CHARACTERS = 200_000;
const live = document.getElementById("live");
const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

function say(id, text) {
  const notice = document.getElementById(id);
  if (notice.textContent !== text) notice.textContent = text;
  notice.hidden = !text;
}

// Changes `old` in place, so that focus, scrolling and selection stay. An id keeps a row or a box itself.
function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!old.attributes) return void (old.nodeValue = fresh.nodeValue);
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const key = (node) => node.id || node.nodeName;
  const spare = new Map([...old.childNodes].map((node) => [key(node), []]));
  for (const node of old.childNodes) spare.get(key(node)).push(node);
  const wanted = [...fresh.childNodes].map((node) => {
    const kept = spare.get(key(node))?.shift();
    if (kept) update(kept, node);
    return kept ?? node;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  // Moving an element would reset it, so the text between elements gives way instead.
  let next = old.firstElementChild;
  for (const node of wanted.filter((node) => node.attributes)) {
    if (node === next) next = next.nextElementSibling;
    else old.insertBefore(node, next);
  }
  wanted.reduceRight((after, node) => {
    if (!node.attributes && (node.parentNode !== old || node.nextSibling !== after)) old.insertBefore(node, after);
    return node;
  }, null);
}

async function refresh() {
  try {
    const page = parsePage(await ask(location.pathname + location.search, { patience: 10_000 }));
    const fresh = page.getElementById("live");
    if (!fresh) throw new Error("Something other than warptune is answering.");
    // Moving a link or a button between press and release would swallow the click.
    while (live.matches(":active")) await pause(100);
    const focused = document.activeElement;
    update(live, fresh);
    if (focused !== document.activeElement) focused.focus({ preventScroll: true });
    say("offline", "");
  } catch (error) {
    say("offline", `This page is out of date, and keeps trying. ${error.message}`);
  }
}

async function follow() {
  let tookMs = 0;
  while (live.dataset.poll) {
    // A page that is slow to render is asked for less often.
    await pause(Math.max(1000 * live.dataset.poll, Math.min(5 * tookMs, 10_000)));
    if (document.hidden) await new Promise((shown) => document.addEventListener("visibilitychange", shown, { once: true }));
    const started = performance.now();
    await refresh();
    tookMs = performance.now() - started;
  }
}

// The bundle of a predicted or imported kernel is built when first asked for, and the page need not wait.
async function showSource(box) {
  try {
    const text = await ask(box.dataset.source, { patience: 600_000 });
    box.textContent = text.slice(0, SOURCE_CHARACTERS) + (text.length > SOURCE_CHARACTERS ? "\n… The link above has the rest." : "");
  } catch (error) {
    box.textContent = `The source cannot be shown: ${error.message}`;
    if (error.isOutage) setTimeout(showSource, 3000, box);
  }
}

document.addEventListener("click", async ({ target }) => {
  if (!target.dataset?.cancel) return;
  try {
    await ask(target.dataset.cancel, { method: "DELETE" });
    say("refusal", "");
    await refresh();
  } catch (error) {
    say("refusal", `Nothing was cancelled. ${error.message}`);
    if (error.isOutage) serverIsBack().then(() => say("refusal", ""));
  }
});
document.querySelectorAll("[data-source]").forEach(showSource);
if (live) follow();
