// Reads the page's data and builds links to its runs.
// Each request is stored as a delta against an earlier one.

const DATA = JSON.parse(document.getElementById("data").textContent);
const RUNS = new Map(DATA.runs.map((run) => [run.id, run]));
const expanded = [];

// The reverse of `shrink` in harness/store/deltas.py.
function expand(stored, base) {
  if (Array.isArray(stored)) {
    const items = [];
    for (const item of stored) {
      if (item.$items) for (const old of base.slice(...item.$items)) items.push(old);
      else items.push(expand(item, base?.[items.length]));
    }
    return items;
  }
  if (stored === null || typeof stored !== "object") return stored;
  if (stored.$same) return base;
  if (stored.$text) {
    // The length is in code points, as Python counts them, but JavaScript indexes by UTF-16 units.
    const [kept, added] = stored.$text;
    return (/[\ud800-\udfff]/.test(base) ? [...base].slice(0, kept).join("") : base.slice(0, kept)) + added;
  }
  const fields = Object.entries(stored).map(([name, field]) => [name, expand(field, base?.[name])]);
  return Object.fromEntries(fields);
}

function requestOf(step) {
  const chain = [];
  for (let at = step.request; at !== null && !expanded[at]; at = DATA.requests[at][0]) chain.push(at);
  for (const at of chain.reverse()) {
    const [base, stored] = DATA.requests[at];
    expanded[at] = expand(stored, expanded[base]);
  }
  return expanded[step.request];
}

function link(...parts) {
  const given = parts.filter((part) => part != null);
  return "#/" + given.map((part) => encodeURIComponent(String(part).toWellFormed())).join("/");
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
  const others = DATA.runs.filter((other) => other !== run && other.status !== "branch");
  const isClean = (other) => other.cassette === run.cassette && (other.scenario ?? "clean") === "clean";
  return others.find((other) => isClean(other) && other.task === run.task) ?? others.find(isClean);
}

function verdictBadges(run) {
  const recovery = run.verdict === "pass" ? run.recovery : null;
  const verdict = run.verdict && badge(recovery ?? run.verdict, recovery ? `pass: ${recovery}` : run.verdict);
  return [verdict, run.test === "failed" && badge("fail", "test failed")];
}
