// A run: its timeline beside the chosen step.

// Keeps one of `items` chosen. Returns the function that chooses, and the keys that call it.
function stepper(items, show, jumps) {
  let chosen = 0;
  const choose = (place) => {
    items[chosen].removeAttribute("aria-current");
    chosen = Math.max(0, Math.min(items.length - 1, place));
    items[chosen].setAttribute("aria-current", "step");
    items[chosen].scrollIntoView({ block: "nearest" });
    show(chosen);
  };
  const jump = (test) => () => {
    const places = [...items.keys()].filter(test);
    if (places.length) choose(places.find((place) => place > chosen) ?? places[0]);
  };
  items.forEach((item, place) => item.addEventListener("click", () => choose(place)));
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
      verdictsOf(run),
      clean && h("a", { href: link("pair", clean.id, run.id) }, "Beside the clean run"),
    ),
    facts([
      ["started", when(run.started)],
      ["mode", run.mode],
      ["evidence", run.evidence],
      ["tokens in / out", run.tokens.map(figure).join(" / ")],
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
  if (!run) return missing(`run ${id}`);
  const { steps } = run;
  const asked = wanted === "end" ? steps.length : steps.findIndex((step) => String(step.index) === wanted);
  if (wanted && asked < 0) return missing(`step ${wanted} in the run ${id}`);
  const items = steps.map((step) => h(`li.step.${step.fault ? "struck" : ""}`, stepLine(step)));
  items.push(h("li.step.end", h("span.number"), badge(run.status), h("span.outline", run.reason)));
  const asides = Map.groupBy(run.asides, ([before]) => before);
  const rows = items.map((item, place) => [
    asides.get(place)?.map(([, words]) => h("li.aside", words)),
    item,
  ]);
  const detail = h("section.detail", { "aria-live": "polite", tabindex: 0 });
  const [curve, moveCursor] = spendCurve([run], (place) => choose(place));
  const show = (place) => {
    put(detail, steps[place] ? stepInFull(run, place, query) : endInFull(run, query));
    detail.scrollTop = 0;
    detail.querySelector("mark")?.scrollIntoView({ block: "nearest" });
    moveCursor(place);
    history.replaceState(null, "", link("run", id, steps[place]?.index ?? "end", query));
  };
  const [choose, keys] = stepper(items, show, [
    ["f", "next fault", (place) => steps[place]?.fault],
    ["e", "next effect", (place) => steps[place]?.effect || steps[place]?.changes],
  ]);
  const clean = (run.scenario ?? "clean") !== "clean" && cleanRunOf(run);
  if (clean)
    keys.push([["c"], "c", "beside the clean run", () => (location.hash = link("pair", clean.id, id))]);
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
