// Searches the text of all runs.
// A message is found at the step that first sent it, not at every step that sent it again.

const MAX_HITS = 200;

function* textsOf(run) {
  let settings;
  for (const step of run.steps) {
    const { body, messages } = requestOf(step);
    const results = [step.result, step.truth].flatMap((number) => DATA.results[number]?.parts ?? []);
    const texts = [
      ...(step.fresh ?? []).map((position) => messages[position].content),
      ...results.map(([, text]) => text),
      messages.length && body === settings ? null : body,
      ...[step.title, step.route, step.fault, step.intent?.[1], ...(step.changes ?? [])],
    ];
    if (messages.length) settings = body;
    yield [step.index, texts];
  }
  yield ["end", [run.output, run.error, run.reason, ...run.findings.flatMap((finding) => finding.slice(1, 3))]];
  yield [null, [run.id, run.task, run.scenario]];
}

function hitRow({ run, index, text }, query) {
  const at = text.search(searchPattern(query));
  const around = (at > 50 ? "…" : "") + text.slice(Math.max(0, at - 50), at + query.length + 110);
  const label = index === null ? "run" : index === "end" ? "outcome" : `step ${index}`;
  return h(
    "a.hit",
    { href: index === null ? link("run", run.id) : link("run", run.id, index, query) },
    h("span.title", h("strong", label), " ", nameOf(run), run.scenario && h("code", run.scenario)),
    h("span.outline", highlight(around, query)),
  );
}

function searchView(query) {
  if (!query) return runsView();
  const pattern = searchPattern(query);
  const hits = [];
  for (const run of DATA.runs) {
    for (const [index, texts] of textsOf(run)) {
      const text = texts.find((candidate) => candidate && pattern.test(candidate));
      if (text) hits.push({ run, index, text });
    }
  }
  const runs = count(new Set(hits.map((hit) => hit.run)).size, "run");
  const heading = hits.length ? `${count(hits.length, "hit")} in ${runs}` : "No run contains that text.";
  const rowsOf = (some) => some.map((hit) => hitRow(hit, query));
  const rest = hits.slice(MAX_HITS);
  const rows = [
    rowsOf(hits.slice(0, MAX_HITS)),
    rest.length > 0 && collapsible(`${formatCount(rest.length)} more`, () => rowsOf(rest)),
  ];
  return { title: "Search", query, body: h("div.page", h("h1", heading), rows), keys: [] };
}
