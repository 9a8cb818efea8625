// Submits the form through the API, and shows each problem beside its field.

import { ask, serverIsBack } from "./api.js";

const OPTIONS = new Set(["arch", "device", "trials", "sizes", "force"]);
const LISTS = new Set(["epilogue", "gate_up_epilogue", "down_epilogue", "widths", "parts", "sizes"]);
const PAIRS = new Set(["kernel", "stride", "padding", "dilation", "upsample"]);
// The words by which an error may mean a field without naming it.
const SYNONYMS = { gate: "epilogue", steps: "epilogue", padded: "padding" };

const form = document.getElementById("submit");
const button = form.querySelector("button");
const fieldNamed = (name) => form.querySelector(`[name="${CSS.escape(name)}"]:enabled`);
const refusal = (errors) => Object.assign(new Error(), { errors });

function fieldValue(name, text) {
  const parts = text.split(name.endsWith("epilogue") ? /[\s,+]+/ : /[\s,x×]+/).filter(Boolean);
  if (LISTS.has(name) || (PAIRS.has(name) && parts.length > 1)) return parts;
  const range = text.match(/^(\d+)\s*\.\.\s*(\d+)$/);
  return range ? { min: range[1], max: range[2] } : text;
}

function request() {
  const [options, workload] = [{}, {}];
  for (const [name, value] of new FormData(form)) {
    if (value.trim()) (OPTIONS.has(name) ? options : workload)[name] = fieldValue(name, value.trim());
  }
  if (workload.op !== "json") return ["/v1/jobs", JSON.stringify({ ...options, workload })];
  return requestFromJson(fieldNamed("json").value.trim(), options);
}

// The text goes as typed: parsing it and writing it again would drop a repeated field and round a large number.
function requestFromJson(text, options) {
  let value;
  try {
    value = JSON.parse(text);
  } catch (error) {
    const place = error.message.match(/line \d+ column \d+/);
    throw refusal([{ field: "", cause: `The workload is not valid JSON${place ? `: see ${place}` : ""}.` }]);
  }
  const isBatch = Array.isArray(value) || value?.workloads !== undefined;
  const isWholeRequest = value?.workloads !== undefined || value?.workload !== undefined;
  const repeated = Object.keys(options).filter((name) => isWholeRequest && name in value);
  if (repeated.length) throw refusal(repeated.map((field) => ({ field, cause: "is given in the JSON too" })));
  const fields = Object.entries(options).map(([name, option]) => `"${name}": ${JSON.stringify(option)}`);
  fields.push(isWholeRequest ? text.slice(1, -1) : `"${isBatch ? "workloads" : "workload"}": ${text}`);
  return [isBatch ? "/v1/jobs/batch" : "/v1/jobs", `{${fields.join(", ")}}`];
}

// One of the server's errors as a line of text, with the fields that it is about.
function locate({ field: path, cause }) {
  const parts = path.split(".").filter((part, at) => part && (at > 0 || !["body", "workload"].includes(part)));
  const line = (names) => [names.join("."), cause].filter(Boolean).join(": ");
  const [own, json] = [fieldNamed(parts[0] ?? ""), fieldNamed("json")];
  if (json) return { text: line(parts), fields: [own?.value && OPTIONS.has(own.name) ? own : json] };
  // A pair or a list is typed into one field, so an item's index would mean nothing.
  if (own) return { text: line(parts.filter(isNaN)), fields: [own] };
  // A rule that spans several fields names them in its cause.
  const named = (cause.match(/\w+/g) ?? []).map((word) => fieldNamed(SYNONYMS[word] ?? word)).filter(Boolean);
  const isTooLarge = !named.length && /memory|limited to/.test(cause);
  const sizes = [...form.querySelectorAll("#shape input:enabled")].filter((each) => each.value);
  return { text: line(parts), fields: isTooLarge ? sizes : named };
}

const problems = new Map(); // Each notice on show, with its fields.

function markFields() {
  for (const field of controls) {
    const ids = [...problems].filter(([, fields]) => fields.includes(field)).map(([notice]) => notice.id);
    field.ariaInvalid = ids.length ? "true" : null;
    if (ids.length) field.setAttribute("aria-describedby", ids.join(" "));
    else field.removeAttribute("aria-describedby");
  }
}

function clearProblems(isOver = () => true) {
  for (const [notice, fields] of problems) {
    if (!isOver(fields, notice)) continue;
    notice.remove();
    problems.delete(notice);
  }
  markFields();
}

function showProblems(error) {
  clearProblems();
  const located = error.errors?.map(locate) ?? [{ text: error.message, fields: [] }];
  for (const [text, fields] of new Map(located.map(({ text, fields }) => [text, fields]))) {
    const notice = document.createElement("p");
    Object.assign(notice, { id: `problem-${problems.size}`, className: "notice bad full", role: "alert", textContent: text });
    let place = fields[0]?.closest("label") ?? button;
    while (problems.has(place.nextElementSibling)) place = place.nextElementSibling;
    place.after(notice);
    problems.set(notice, fields);
    if (error.isOutage) serverIsBack().then(() => clearProblems((_, each) => each === notice));
  }
  markFields();
  const first = form.querySelector("[role=alert]");
  problems.get(first)[0]?.focus({ preventScroll: true });
  first.scrollIntoView({ block: "center" });
}

function showFields() {
  for (const group of form.querySelectorAll("[data-ops]")) {
    group.hidden = group.disabled = !group.dataset.ops.split(" ").includes(form.elements.op.value);
  }
}

// Going back, a browser would mix up the fields that share a name, so the page keeps its own values.
const controls = [...form.querySelectorAll("[name]")];
const property = (control) => (control.type === "checkbox" ? "checked" : "value");
if (history.state?.length === controls.length) controls.forEach((each, at) => (each[property(each)] = history.state[at]));
showFields();

form.addEventListener("input", ({ target }) => {
  clearProblems((fields) => target.name === "op" || !fields.length || fields.includes(target));
});
form.addEventListener("change", () => {
  showFields();
  history.replaceState(controls.map((each) => each[property(each)]), "");
});
form.addEventListener("submit", async (event) => {
  event.preventDefault();
  clearProblems();
  button.textContent = "Submitting…";
  try {
    const [path, body] = request();
    const answer = JSON.parse(await ask(path, { method: "POST", body }));
    location.assign(answer.model ? `/ui/models/${answer.model}` : `/ui/jobs/${answer.id}`);
  } catch (error) {
    showProblems(error);
  }
  button.textContent = "Tune";
});
