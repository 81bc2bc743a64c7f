// The first view: the overall result, then the findings, then a line for each data set and sweep.

const SHOWN_FINDINGS = 20;

function overallBanner() {
  const { state, title, note, counts, sessions } = DATA.overall;
  const [tone, sign] = stateStyle(state);
  const testsLink = ([status, times]) =>
    h("a", { href: link("tests", status) }, countBadges([[status, times]]));
  const sessionLine = ([command, started, exitCode]) =>
    h(
      "p.session",
      h("code", command),
      h("span", formatTime(started), exitCode != null && `, exit code ${exitCode}`),
    );
  const current = DATA.runs.filter((run) => !run.test?.earlier);
  const evidence = [...Map.groupBy(current, (run) => run.evidence)].map(([name, runs]) =>
    h("span", evidenceBadge(name), ` ${count(runs.length, "run")}`),
  );
  return h(
    `section.overall.${tone}`,
    { "data-state": state },
    h("h1", h("span.sign", { "aria-hidden": "true" }, sign), title),
    note && h("p", note),
    counts.length > 0 && h("div.badges", (state === "passed" ? counts.toReversed() : counts).map(testsLink)),
    evidence.length > 0 && h("p.session", "Evidence", evidence),
    sessions.map(sessionLine),
  );
}

function findingCard(finding) {
  const { state, title, about, notes = [], message, commands = [], members = [] } = finding;
  const run = RUNS.get(finding.run);
  const dataset = DATA.datasets.findIndex((other) => other.test === title);
  const href = run ? link("run", run.id) : dataset >= 0 && link("dataset", dataset);
  const memberList = () =>
    h(
      "ul.members",
      members.map(([name, id]) => h("li", runLink(id, name))),
    );
  const clean = run && (run.scenario ?? "clean") !== "clean" && cleanRunOf(run);
  return h(
    `article.finding.${stateStyle(state)[0]}`,
    h("h3", badge(state), " ", href ? h("a.item", { href }, title) : title),
    (about || notes.length > 0) && h("p.dim", [about, ...notes].filter(Boolean).join(" · ")),
    messageText(message, run),
    commands.map(commandLine),
    clean && h("p", h("a", { href: link("pair", clean.id, run.id) }, "Compare with the clean run")),
    (members.length > 1 || (members.length > 0 && state === "no result")) &&
      collapsible(count(members.length, "test"), memberList),
  );
}

function findingSection(noun, findings) {
  if (!findings.length) return null;
  const rest = findings.slice(SHOWN_FINDINGS);
  return [
    h("h2", count(findings.length, noun)),
    findings.slice(0, SHOWN_FINDINGS).map(findingCard),
    rest.length > 0 && collapsible(`${formatCount(rest.length)} more`, () => rest.map(findingCard)),
  ];
}

function overviewView() {
  const isKnown = (finding) => ["accepted", "xfailed"].includes(finding.state);
  const datasets = DATA.datasets.map((dataset, number) =>
    h(
      `div.card.${dataset.state === "failed" ? "bad" : ""}`,
      h("a.item", { href: link("dataset", number) }, dataset.test),
      h("div.badges", badge(dataset.state), dataset.headline),
      scoreBar(dataset.score, dataset.min_score, dataset.state),
    ),
  );
  const sweeps = DATA.sweeps.map((sweep, number) =>
    h(
      `div.card.${sweep.failed ? "bad" : ""}`,
      h("a.item", { href: link("sweep", number) }, sweep.title),
      sweepCounts(sweep),
    ),
  );
  const body = h(
    "div.page.narrow",
    overallBanner(),
    findingSection(
      "finding",
      DATA.findings.filter((finding) => !isKnown(finding)),
    ),
    DATA.warnings.map((warning) => notice("warn", "warning", warning)),
    datasets.length > 0 && [h("h2", count(datasets.length, "data set")), datasets],
    sweeps.length > 0 && [h("h2", count(sweeps.length, "sweep")), sweeps],
    findingSection("accepted finding", DATA.findings.filter(isKnown)),
    !DATA.tests.length &&
      DATA.runs.length > 0 && [h("h2", count(DATA.runs.length, "run")), runTable(DATA.runs)],
    h("p.dim", `This page was written at ${formatTime(DATA.written)}, and does not change.`),
  );
  return { title: DATA.overall.title, address: link("result"), body, keys: itemKeys(body) };
}
