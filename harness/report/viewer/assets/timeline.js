// The view of one run: its result and findings, and its timeline next to the details of the selected step.

const ROWS_IN_A_CHUNK = 100;

// Builds a timeline from its rows. The browser lays out a chunk of them only when it comes into view.
function timelineOf(rows) {
  const chunks = [];
  for (let start = 0; start < rows.length; start += ROWS_IN_A_CHUNK) {
    chunks.push(h("ol", rows.slice(start, start + ROWS_IN_A_CHUNK)));
  }
  return h(`div.timeline.${chunks.length > 2 ? "long" : ""}`, chunks);
}

// Scrolls an element into view within one pane, and leaves the page where it is.
function reveal(element, pane, margin = 48) {
  if (!element) return;
  const [inner, outer] = [element.getBoundingClientRect(), pane.getBoundingClientRect()];
  const [above, below] = [inner.top - margin - outer.top, inner.bottom + margin - outer.bottom];
  if (above < 0) pane.scrollTop += above;
  else if (below > 0) pane.scrollTop += Math.min(above, below);
}

// Keeps one of `items` selected. Returns the function that selects an item, and its keyboard shortcuts.
function stepper(items, show, jumps) {
  let chosen = 0;
  const choose = (position) => {
    items[chosen].removeAttribute("aria-current");
    items[chosen].parentNode.classList.remove("chosen");
    chosen = Math.max(0, Math.min(items.length - 1, position));
    items[chosen].setAttribute("aria-current", "step");
    items[chosen].parentNode.classList.add("chosen");
    reveal(items[chosen], items[chosen].closest(".timeline"));
    show(chosen);
  };
  const jump = (test) => () => {
    const positions = [...items.keys()].filter(test);
    if (positions.length) choose(positions.find((position) => position > chosen) ?? positions[0]);
  };
  items.forEach((item, position) => item.addEventListener("click", () => choose(position)));
  const keys = [
    [["ArrowDown", "j"], "↓ j", "next", () => choose(chosen + 1)],
    [["ArrowUp", "k"], "↑ k", "previous", () => choose(chosen - 1)],
    [["Home"], "Home", "first", () => choose(0)],
    [["End"], "End", "outcome", () => choose(items.length)],
    ...jumps.map(([key, words, test]) => [[key], key, words, jump(test)]),
  ];
  return [choose, keys];
}

// Returns what stands between the steps of a run, by the position of the step that follows it.
function linesBetweenSteps(run) {
  const lines = run.asides.map(([before, words]) => [before, h("div.aside", words)]);
  run.turns.forEach((turn, at) => {
    const question = questionIn(run.steps.slice(turn.start, run.turns[at + 1]?.start));
    lines.push([turn.start, h("div.turn", h("strong", `Turn ${turn.number}`), " ", question?.slice(0, 200))]);
  });
  const groups = Map.groupBy(lines, ([before]) => before);
  return (position) => groups.get(position)?.map(([, line]) => line);
}

// The test's own message is added unless it only repeats what the run's journal says.
function findingsOf(run) {
  const message = run.test?.message;
  const isTold = ({ message: own }) => message.includes(own.split("\n")[0]);
  if (!message || run.findings.some((finding) => finding.tone !== "warn" && isTold(finding)))
    return run.findings;
  const tone = FAILING.includes(run.state) || run.state === "wrong answer" ? "bad" : "warn";
  return [{ tone, title: "the test", message }, ...run.findings];
}

function runFindings(run) {
  const isExcused = run.state === "passed" || run.state === "accepted";
  const toNotice = ({ tone, title, message, step }) =>
    h(
      `div.notice.${isExcused ? "warn" : tone}`,
      h("strong", title),
      step != null && [" at ", withStepLinks(`step ${step}`, run)],
      run.state === "passed" && tone !== "warn" && h("span.dim", " · the test passed all the same"),
      messageText(message, run),
    );
  const findings = findingsOf(run);
  const commands = [
    ["Run it again", findings.length > 0 && (run.test?.rerun ?? run.rerun)],
    ["Record it again", run.record],
  ];
  return h(
    "div.findings",
    findings.map(toNotice),
    commands.filter(([, command]) => command).map(commandLine),
  );
}

function runHead(run, clean) {
  return h(
    "div.about",
    h("h1", nameOf(run), run.scenario && [" ", h("code", run.scenario)]),
    h(
      "div.badges",
      resultBadge(run),
      run.test?.earlier && h("span.dim", "from an earlier session"),
      clean && h("a", { href: link("pair", clean.id, run.id) }, "Compare with the clean run"),
    ),
    factList([
      ["agent", statusLabel(run)],
      ["evidence", evidenceBadge(run.evidence)],
      ["mode", run.mode],
      ["started", formatTime(run.started)],
      ["tokens in / out", run.tokens.map(formatCount).join(" / ")],
      ["billed", run.billed],
      ["rework", run.rework],
      ["not compared", run.uncompared],
      ["note", run.note],
    ]),
  );
}

// A run opens where it went wrong: at its problem, its fault, the step that a finding names, or its outcome.
function openingPosition(run) {
  const findings = findingsOf(run).filter((finding) => finding.tone !== "warn");
  const positionOf = (index) => run.steps.findIndex((step) => step.index === index);
  const named = findings.map(({ message }) => message.match(/\bsteps? (\d+)/i)).find(Boolean);
  const candidates = [
    positionOf(findings.find((finding) => finding.step != null)?.step),
    run.steps.findIndex((step) => step.fault),
    positionOf(Number(named?.[1])),
    findings.length ? run.steps.length : 0,
  ];
  return candidates.find((position) => position >= 0);
}

function runView(id, wanted, query) {
  const run = RUNS.get(id);
  if (!run) return notFoundView(`run ${id}`);
  const { steps } = run;
  const asked = wanted === "end" ? steps.length : steps.findIndex((step) => String(step.index) === wanted);
  if (wanted && asked < 0) return notFoundView(`step ${wanted} in the run ${id}`);
  const items = steps.map((step) => h(`li.step.${step.fault ? "faulted" : ""}`, stepLine(step)));
  items.push(h("li.step.end", endLine(run)));
  const between = linesBetweenSteps(run);
  const rows = items.map((item, position) => [between(position)?.map((line) => h("li", line)), item]);
  const detail = h("section.detail", { "aria-live": "polite", tabindex: 0 });
  const [curve, moveCursor] = spendCurve([run], (position) => choose(position));
  const show = (position) => {
    setChildren(detail, steps[position] ? stepDetail(run, position, query) : outcomeDetail(run, query));
    detail.scrollTop = 0;
    reveal(detail.querySelector("mark"), detail);
    moveCursor(position);
    replaceAddress(link("run", id, steps[position]?.index ?? "end", query));
  };
  const hasEffect = (step) => step && (step.effect || step.changes || step.files);
  const [choose, keys] = stepper(items, show, [
    ["f", "next fault", (position) => steps[position]?.fault],
    ["e", "next effect", (position) => hasEffect(steps[position])],
  ]);
  const clean = (run.scenario ?? "clean") !== "clean" && cleanRunOf(run);
  if (clean)
    keys.push([["c"], "c", "compare with the clean run", () => (location.hash = link("pair", clean.id, id))]);
  return {
    title: run.scenario ?? nameOf(run),
    body: h(
      "div.run",
      h("div.head", runHead(run, clean), runFindings(run), curve),
      h("div.panes", timelineOf(rows), detail),
    ),
    keys,
    shown: () => choose(wanted ? asked : openingPosition(run)),
  };
}
