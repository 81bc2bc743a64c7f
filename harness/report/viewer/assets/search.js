// Searches the tests, and the text of all runs.
// A message is found at the step that first sent it, not at every step that sent it again.

const MAX_HITS = 200;

function textsOfStep(step, isNewBody) {
  const results = [step.result, step.truth].filter(Boolean);
  return [
    ...newMessagesOf(step).map((message) => textOf(message.text)),
    ...results.flatMap(([notes, parts]) => [...parts.map(([, text]) => textOf(text)), textOf(notes)]),
    isNewBody && textOf(step.body),
    ...[step.title, `${step.kind} ${step.title}`, step.outline, textOf(step.route), step.fault, step.drift],
    ...[step.intent?.[1], ...(step.changes ?? []), ...stepMarks(step).map(([, words]) => words)],
    ...(step.files ?? []).flatMap(([heading, diff]) => [heading, textOf(diff)]),
    ...(step.reach?.accesses ?? []).map(([words]) => words),
  ];
}

// Yields each place in a run, with its texts. The place is a step's index, "end", or null for the whole run.
function* textsOf(run) {
  const asides = Map.groupBy(run.asides, ([before]) => before);
  const turns = Map.groupBy(run.turns, (turn) => turn.start);
  const between = (position) => [
    ...(asides.get(position) ?? []).map(([, words]) => words),
    ...(turns.get(position) ?? []).map((turn) => `Turn ${turn.number}`),
  ];
  let settings;
  for (const [position, step] of run.steps.entries()) {
    yield [
      step.index,
      [...textsOfStep(step, step.history == null || step.body !== settings), ...between(position)],
    ];
    if (step.history != null) settings = step.body;
  }
  const findings = run.findings.map(({ title, message }) => `${title} ${message}`);
  const grades = run.grades.flatMap(([, rubric, reason]) => [rubric, reason]);
  const ending = [run.output, run.error, `${run.status} ${run.reason}`, ...between(run.steps.length)];
  yield ["end", [...ending, ...findings, run.test?.message, ...grades]];
  yield [null, [run.id, run.task, run.scenario]];
}

function* hitsFor(query) {
  const pattern = searchPattern(query);
  const firstMatch = (texts) => texts.find((text) => text && pattern.test(text));
  for (const [name, status, message, id] of DATA.tests) {
    const text = !RUNS.has(id) && firstMatch([message, name]);
    if (text) yield { href: link("tests", status), label: "test", name, text };
  }
  for (const run of DATA.runs) {
    for (const [index, texts] of textsOf(run)) {
      const text = firstMatch(texts);
      if (!text) continue;
      const href = index === null ? link("run", run.id) : link("run", run.id, index, query);
      const label = index === null ? "run" : index === "end" ? "outcome" : `step ${index}`;
      yield { href, label, name: nameOf(run), run, text };
    }
  }
}

function hitRow({ href, label, name, run, text }, query) {
  const at = text.search(searchPattern(query));
  const around = (at > 50 ? "…" : "") + text.slice(Math.max(0, at - 50), at + query.length + 110);
  return h(
    "a.hit.item",
    { href },
    h("span.title", h("strong", label), " ", name, run?.scenario && [" ", h("code", run.scenario)]),
    h("span.outline", highlight(around, query)),
  );
}

function searchView(typed = "") {
  const query = typed.trim();
  const hits = query ? [...hitsFor(query)] : [];
  const runs = new Set(hits.map((hit) => hit.run).filter(Boolean)).size;
  let heading = query ? "Nothing on this page contains that text." : "Type to search every test and step.";
  if (hits.length) heading = count(hits.length, "hit") + (runs ? ` in ${count(runs, "run")}` : "");
  const rowsOf = (some) => some.map((hit) => hitRow(hit, query));
  const rest = hits.slice(MAX_HITS);
  const body = h(
    "div.page",
    h("h1", heading),
    rowsOf(hits.slice(0, MAX_HITS)),
    rest.length > 0 && collapsible(`${formatCount(rest.length)} more`, () => rowsOf(rest)),
  );
  return { title: "Search", query: typed, body, keys: itemKeys(body) };
}
