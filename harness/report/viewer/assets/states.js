// The colour and the symbol of each state. Colour is never the only difference between two states.

// How a test went. A scenario that passed has one of the four recoveries instead.
const STATES = {
  passed: ["good", "✓"],
  recovered: ["good", "✓"],
  "failed cleanly": ["calm", "○"],
  "failed half-way": ["warn", "◐"],
  stopped: ["calm", "■"],
  accepted: ["warn", "!"],
  xfailed: ["warn", "x"],
  "wrong answer": ["warn", "✕"],
  skipped: ["plain", "–"],
  "not run": ["odd", "–"],
  "no result": ["plain", "?"],
  inconclusive: ["odd", "?"],
  failed: ["fatal", "✕"],
  error: ["fatal", "!"],
  died: ["fatal", "†"],
  running: ["busy", "►"],
};
const RECOVERIES = ["recovered", "failed cleanly", "failed half-way", "stopped"];
const FAILING = ["failed", "error", "inconclusive", "died"];

// Where a reply came from.
const EVIDENCE = {
  recorded: ["plain", "A real reply, replayed from the cassette"],
  trace: ["calm", "From an imported trace, which may not hold every field"],
  "stand-in": ["odd", "Made up by the harness, since the recording has no reply for this"],
  stale: ["warn", "Recorded for an earlier version of the request"],
  live: ["live", "A real call, made in this run"],
};

function stateStyle(state) {
  return Object.hasOwn(STATES, state) ? STATES[state] : ["plain", "–"];
}

function stateWords(state) {
  if (state === "xfailed") return "expected to fail";
  return RECOVERIES.includes(state) ? `passed: ${state}` : state;
}

function badge(state, words = stateWords(state)) {
  const [tone, sign] = stateStyle(state);
  return h(`span.badge.${tone}`, { "data-state": state }, `${sign} ${words}`);
}

// Takes pairs of a state and how often it occurs.
function countBadges(counts) {
  const isNoun = (state) => state === "error" || state === "wrong answer";
  return counts.map(([state, times]) =>
    badge(state, isNoun(state) ? count(times, state) : `${formatCount(times)} ${stateWords(state)}`),
  );
}

// Counts states, the worst first.
function countStates(states) {
  const order = [...FAILING, "not run", "no result", "wrong answer", "accepted", ...Object.keys(STATES)];
  const counts = [...Map.groupBy(states, (state) => state)].map(([state, same]) => [state, same.length]);
  return counts.sort(([a], [b]) => order.indexOf(a) - order.indexOf(b));
}

function evidenceBadge(evidence) {
  const [tone, title] = EVIDENCE[evidence] ?? ["plain"];
  return evidence && h(`span.evidence.${tone}`, { title }, evidence);
}

// The result of a run's test. Without one, it is what the run's journal allows to be said.
function resultBadge(run) {
  if (run.state === "no result") return badge(run.state, "no test result");
  return badge(run.state === "passed" ? (run.recovery ?? run.state) : run.state);
}

// How the agent ended. That is neither good nor bad by itself, so it has no colour.
function statusLabel(run) {
  return h("span.status", { title: run.reason }, run.status);
}
