// The view of one run: its timeline, next to the details of the selected step.

// Keeps one of `items` selected. Returns the function that selects an item, and its keyboard shortcuts.
function stepper(items, show, jumps) {
  let chosen = 0;
  const choose = (position) => {
    items[chosen].removeAttribute("aria-current");
    chosen = Math.max(0, Math.min(items.length - 1, position));
    items[chosen].setAttribute("aria-current", "step");
    items[chosen].scrollIntoView({ block: "nearest" });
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

function runHead(run, clean) {
  const stepLink = (index) => index != null && h("a", { href: link("run", run.id, index) }, ` Step ${index}`);
  return h(
    "div.about",
    h("h1", nameOf(run), run.scenario && h("code", run.scenario)),
    h(
      "div.badges",
      badge(run.status),
      verdictBadges(run),
      clean && h("a", { href: link("pair", clean.id, run.id) }, "Compare with the clean run"),
    ),
    factList([
      ["started", formatTime(run.started)],
      ["mode", run.mode],
      ["evidence", run.evidence],
      ["tokens in / out", run.tokens.map(formatCount).join(" / ")],
      ["billed", run.billed],
      ["note", run.note],
    ]),
    h(
      "div.findings",
      run.findings.map(([tone, title, message, index]) => notice(tone, title, message, stepLink(index))),
    ),
  );
}

function runView(id, wanted, query) {
  const run = RUNS.get(id);
  if (!run) return notFoundView(`run ${id}`);
  const { steps } = run;
  const asked = wanted === "end" ? steps.length : steps.findIndex((step) => String(step.index) === wanted);
  if (wanted && asked < 0) return notFoundView(`step ${wanted} in the run ${id}`);
  const items = steps.map((step) => h(`li.step.${step.fault ? "faulted" : ""}`, stepLine(step)));
  items.push(h("li.step.end", h("span.number"), badge(run.status), h("span.outline", run.reason)));
  const asides = Map.groupBy(run.asides, ([before]) => before);
  const rows = items.map((item, position) => [
    asides.get(position)?.map(([, words]) => h("li.aside", words)),
    item,
  ]);
  const detail = h("section.detail", { "aria-live": "polite", tabindex: 0 });
  const [curve, moveCursor] = spendCurve([run], (position) => choose(position));
  const show = (position) => {
    setChildren(detail, steps[position] ? stepDetail(run, position, query) : outcomeDetail(run, query));
    detail.scrollTop = 0;
    detail.querySelector("mark")?.scrollIntoView({ block: "nearest" });
    moveCursor(position);
    history.replaceState(null, "", link("run", id, steps[position]?.index ?? "end", query));
  };
  const [choose, keys] = stepper(items, show, [
    ["f", "next fault", (position) => steps[position]?.fault],
    ["e", "next effect", (position) => steps[position]?.effect || steps[position]?.changes],
  ]);
  const clean = (run.scenario ?? "clean") !== "clean" && cleanRunOf(run);
  if (clean)
    keys.push([["c"], "c", "compare with the clean run", () => (location.hash = link("pair", clean.id, id))]);
  return {
    title: run.scenario ?? nameOf(run),
    body: h(
      "div.run",
      h("div.head", runHead(run, clean), curve),
      h("div.panes", h("ol.timeline", rows), detail),
    ),
    keys,
    shown: () => choose(wanted ? asked : steps.findIndex((step) => step.fault)),
  };
}
