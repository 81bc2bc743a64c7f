// Reads the page's data and builds links to its runs. requests.py describes the tables of texts and messages.

const DATA = JSON.parse(document.getElementById("data").textContent);
const RUNS = new Map(DATA.runs.map((run) => [run.id, run]));

// Returns a row of the table of texts, and keeps it whole from then on.
function textOf(number) {
  const chain = [];
  for (let at = number; typeof DATA.texts[at] === "object"; at = DATA.texts[at][0]) chain.push(at);
  for (const at of chain.reverse()) {
    const [base, kept, added] = DATA.texts[at];
    const text = DATA.texts[base];
    // The length is in code points, as Python counts them, but JavaScript indexes by UTF-16 units.
    const start = /[\ud800-\udfff]/.test(text) ? [...text].slice(0, kept).join("") : text.slice(0, kept);
    DATA.texts[at] = start + added;
  }
  return DATA.texts[number];
}

// Applies the parts of a history to the items of its base. The usual history only appends, in place.
function applyParts(items, parts) {
  const [first, ...rest] = parts;
  if (first[0] === 0 && rest.every((part) => typeof part === "number")) {
    items.length = first[1];
    for (const item of rest) items.push(item);
    return items;
  }
  return parts.flatMap((part) => (typeof part === "number" ? part : items.slice(...part)));
}

function messagesOfItem(item, isNew) {
  return DATA.items[item].map(([role, text, name, id, error]) => ({ role, text, name, id, error, isNew }));
}

// Returns every message that a step sent. Those that its earlier request lacked have `isNew`.
function messagesOf(step) {
  if (step.history == null) return [];
  const [base, parts] = DATA.histories[step.history];
  const chain = [];
  for (let at = base; at !== null; at = DATA.histories[at][0]) chain.push(DATA.histories[at][1]);
  const earlier = chain.reduceRight(applyParts, []);
  return parts.flatMap((part) =>
    typeof part === "number"
      ? messagesOfItem(part, true)
      : earlier.slice(...part).flatMap((item) => messagesOfItem(item, false)),
  );
}

// Returns only the new ones, which takes no longer in a long conversation.
function newMessagesOf(step) {
  const parts = DATA.histories[step.history]?.[1] ?? [];
  return parts.flatMap((part) => (typeof part === "number" ? messagesOfItem(part, true) : []));
}

// Returns what the user said in these steps, if a model was told.
function questionIn(steps) {
  const first = steps.find((step) => step.history != null);
  const message = first && newMessagesOf(first).findLast(({ role }) => role === "user");
  return message && textOf(message.text);
}

function link(...parts) {
  const given = parts.filter((part) => part != null);
  return "#/" + given.map((part) => encodeURIComponent(String(part).toWellFormed())).join("/");
}

// Links to a run if the page has it, and otherwise returns just the words.
function runLink(id, ...words) {
  return RUNS.has(id) ? h("a", { href: link("run", id) }, words) : words;
}

function nameOf(run) {
  return run.mode === "cassette" ? run.id : run.task;
}

// Returns a test's name without its file.
function shortName(name) {
  return name.replace(/^\S+\.py::/, "");
}

// Finds the run to compare this one with: the same task with no fault, or else the cassette that it replayed.
function cleanRunOf(run) {
  const isClean = (other) => other.cassette === run.cassette && (other.scenario ?? "clean") === "clean";
  const others = DATA.runs.filter(
    (other) => other !== run && other.status !== "branch" && other.mode !== "judge" && isClean(other),
  );
  const distance = (other) => Math.abs(new Date(other.started) - new Date(run.started));
  others.sort((a, b) => distance(a) - distance(b));
  return others.find((other) => other.task === run.task) ?? others[0];
}
