// The view of a data set: its score, the score of each group, and each case with its answer and grade.

const SHOWN_CHARACTERS = 300;

// A bar for a share from 0 to 1, with a mark at the minimum.
function scoreBar(score, minimum, state) {
  if (score == null) return null;
  const tone = state === "passed" ? "good" : state === "failed" ? "bad" : "side0";
  return svg(
    "svg",
    { class: `score ${tone}`, viewBox: "0 0 100 10", preserveAspectRatio: "none", "aria-hidden": "true" },
    svg("rect", { class: "track", y: 2, width: 100, height: 6 }),
    svg("rect", { class: "share", y: 2, width: 100 * score, height: 6 }),
    minimum != null && svg("line", { x1: 100 * minimum, x2: 100 * minimum, y1: 0, y2: 10 }),
  );
}

// Shows recorded text, with the end of a long one folded.
function excerpt(text) {
  if (text == null) return null;
  if (text.length <= SHOWN_CHARACTERS) return h("span.recorded", text);
  return [
    h("span.recorded", `${text.slice(0, SHOWN_CHARACTERS)}…`),
    collapsible("All of it", () => h("span.recorded", text)),
  ];
}

function gradeLines(run) {
  const states = { pass: "passed", fail: "wrong answer", unreadable: "inconclusive" };
  return run.grades.map(([grade, rubric, reason, judge]) =>
    h(
      "div.grade",
      runLink(judge, badge(states[grade], `judge: ${grade}`)),
      " ",
      h("span.recorded", reason),
      rubric && h("span.outline", `Rubric: ${rubric}`),
    ),
  );
}

function caseCells(row) {
  const run = RUNS.get(row.run);
  const hasMoved = row.before != null && row.before !== (row.state === "passed");
  const isJudgesWords = run?.grades.some(([grade]) => grade === "fail") && row.reason.startsWith("judged:");
  return [
    [badge(row.state), hasMoved && h("span.outline", row.before ? "passed before" : "was wrong before")],
    [
      run ? h("a.item", { href: link("run", run.id, "end") }, row.id) : row.id,
      row.group && h("span.outline", row.group),
      run && run.evidence !== "recorded" && h("span.outline", evidenceBadge(run.evidence)),
    ],
    run && excerpt(questionIn(run.steps)),
    run ? excerpt(run.output ?? run.error) : h("span.dim", "It has no run on this page."),
    [run && gradeLines(run), !isJudgesWords && row.reason && richText(row.reason.split("\n")[0], run)],
  ];
}

function datasetView(number, filter) {
  const dataset = DATA.datasets[Number(number)];
  if (!dataset) return notFoundView(`data set ${number}`);
  const ordered = dataset.cases.toSorted((a, b) => (a.state === "passed") - (b.state === "passed"));
  const [chips, cases] = filtered(["dataset", number], ordered, (row) => row.state, filter);
  const groups = Object.entries(dataset.groups).sort(([, a], [, b]) => a.score - b.score);
  const groupLine = ([name, { score, passed, total }]) =>
    h("div", h("span", name || "(blank)"), scoreBar(score), h("span.dim", `${passed} of ${total}`));
  const body = h(
    "div.page.cases",
    h("h1", dataset.test),
    h("div.badges", badge(dataset.state), h("strong", dataset.headline)),
    scoreBar(dataset.score, dataset.min_score, dataset.state),
    groups.length > 0 && [h("h2", `By ${dataset.by}`), h("div.groups", groups.map(groupLine))],
    h("h2", "Cases"),
    h("div.bar", chips),
    table(["result", "case", "question", "answer", "grade"], cases, caseCells),
  );
  return { title: dataset.test, body, keys: itemKeys(body) };
}
