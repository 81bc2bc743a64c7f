// The lists of tests and of runs. The reader can pick two runs to compare side by side.

const SHOWN_ROWS = 500;
const picked = new Set();

// The keys that move the focus through the main links of a view.
function itemKeys(body) {
  const move = (by) => () => {
    const links = [...body.querySelectorAll("a.item")];
    links[Math.max(0, links.indexOf(document.activeElement) + by)]?.focus();
  };
  return [
    [["ArrowDown", "j"], "↓ j", "next", move(1)],
    [["ArrowUp", "k"], "↑ k", "previous", move(-1)],
    [[], "Enter", "open"],
  ];
}

// Builds a table whose rows become cards on a narrow screen. A heading that ends in "#" is for figures.
// `cellsOf` returns the cells of one row, and `attributesOf` its attributes.
function table(headings, rows, cellsOf, attributesOf = () => ({})) {
  const classOf = (heading) => (heading.endsWith("#") ? "figure" : heading.split(" ")[0]);
  const label = (heading) => heading.replace("#", "");
  const toRow = (row) =>
    h(
      "tr",
      attributesOf(row),
      cellsOf(row).map((cell, at) =>
        h(`td.${classOf(headings[at])}`, { "data-label": label(headings[at]) }, cell),
      ),
    );
  const head = headings.map((heading) => h(`th.${classOf(heading)}`, { scope: "col" }, label(heading)));
  const build = (some) => h("table.list", h("thead", h("tr", head)), h("tbody", some.map(toRow)));
  const rest = rows.slice(SHOWN_ROWS);
  return [
    build(rows.slice(0, SHOWN_ROWS)),
    rest.length > 0 && collapsible(`${formatCount(rest.length)} more`, () => build(rest)),
  ];
}

// Returns the links that filter a list by state, and the rows that the chosen one leaves.
function filtered(address, rows, stateOf, wanted) {
  const counts = countStates(rows.map(stateOf));
  const chosen = counts.some(([state]) => state === wanted) ? wanted : "all";
  const chips = [["all", rows.length], ...counts].map(([state, times]) =>
    h(
      "a.chip",
      { href: link(...address, state), "aria-current": state === chosen },
      `${stateWords(state)} ${formatCount(times)}`,
    ),
  );
  return [chips, rows.filter((row) => chosen === "all" || stateOf(row) === chosen)];
}

function testsView(filter) {
  const [chips, tests] = filtered(["tests"], DATA.tests, ([, status]) => status, filter);
  const cellsOf = ([name, status, message, id]) => [
    badge(status),
    [
      RUNS.has(id) ? h("a.item", { href: link("run", id) }, name) : name,
      message && h("span.outline", richText(message.split("\n")[0].slice(0, 300))),
    ],
    evidenceBadge(RUNS.get(id)?.evidence),
  ];
  const body = h("div.page", h("div.bar", chips), table(["result", "name", "evidence"], tests, cellsOf));
  return { title: "Tests", body, keys: itemKeys(body) };
}

// With `onPick`, each row has a box to tick.
function runTable(runs, onPick) {
  const box = (run) => {
    const change = (event) => {
      picked[event.target.checked ? "add" : "delete"](run.id);
      onPick();
    };
    return h("input", {
      type: "checkbox",
      checked: picked.has(run.id),
      "aria-label": `Pick ${run.id}`,
      change,
    });
  };
  const cellsOf = (run) => [
    ...(onPick ? [box(run)] : []),
    resultBadge(run),
    [
      h("a.item", { href: link("run", run.id), title: nameOf(run) }, shortName(nameOf(run))),
      run.scenario && [" ", h("code", run.scenario)],
      run.mode === "judge" && h("span.dim", " · its judge"),
      run.test?.earlier && h("span.dim", " · from an earlier session"),
    ],
    statusLabel(run),
    formatCount(run.steps.length),
    run.spend,
    evidenceBadge(run.evidence),
    formatTime(run.started),
  ];
  const headings = [
    ...(onPick ? [""] : []),
    "result",
    "name",
    "agent",
    "steps#",
    "spend#",
    "evidence",
    "started",
  ];
  return table(headings, runs, cellsOf, (run) => ({ "data-run": run.id }));
}

function runsView(filter) {
  const rank = (run) => (run.test?.earlier ? 2 : FAILING.includes(run.state) ? 0 : 1);
  const ordered = DATA.runs.toSorted((a, b) => rank(a) - rank(b));
  const [chips, runs] = filtered(["runs"], ordered, (run) => run.state, filter);
  const button = h("button.main", { type: "button", click: () => (location.hash = link("pair", ...picked)) });
  const onPick = () => {
    button.disabled = picked.size !== 2;
    setChildren(button, picked.size === 2 ? "Side by side" : `Pick two to compare (${picked.size})`);
  };
  onPick();
  const body = h("div.page", h("div.bar", chips, button), runTable(runs, onPick));
  return { title: "Runs", body, keys: itemKeys(body) };
}
