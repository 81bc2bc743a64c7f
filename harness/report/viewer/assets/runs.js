// The list of runs. The reader can pick two of them to compare side by side.

const picked = new Set();

function isFailing(run) {
  return run.verdict === "fail" || run.test === "failed" || run.findings.some(([tone]) => tone === "bad");
}

function runRow(run, changed) {
  const change = (event) => {
    picked[event.target.checked ? "add" : "delete"](run.id);
    changed();
  };
  const box = { type: "checkbox", checked: picked.has(run.id), "aria-label": `Pick ${run.id}`, change };
  return h(
    "tr",
    { "data-run": run.id },
    h("td", h("input", box)),
    h("td", { title: run.reason }, badge(run.status)),
    h(
      "td.name",
      h(
        "a",
        { href: link("run", run.id), title: nameOf(run) },
        shortName(nameOf(run)),
        run.scenario && h("code", run.scenario),
      ),
    ),
    h(
      "td",
      verdictBadges(run),
      !run.verdict && run.findings.slice(0, 1).map(([, title]) => badge("fail", title)),
    ),
    h("td.figure", formatCount(run.steps.length)),
    h("td.figure", run.spend),
    h("td", run.evidence),
    h("td.dim", formatTime(run.started)),
  );
}

function runsView(filter) {
  const groups = new Map([
    ["all", DATA.runs],
    ["failing", DATA.runs.filter(isFailing)],
    ...Map.groupBy(DATA.runs, (run) => run.status),
  ]);
  const chosen = groups.has(filter) ? filter : "all";
  const chips = [...groups].map(
    ([name, runs]) =>
      (runs.length > 0 || name === "all") &&
      h(
        "a.chip",
        { href: link("runs", name), "aria-current": name === chosen },
        `${name === "failing" ? "failing a check" : name} ${runs.length}`,
      ),
  );
  const button = h("button", { type: "button", click: () => (location.hash = link("pair", ...picked)) });
  const changed = () => {
    button.disabled = picked.size !== 2;
    setChildren(button, picked.size === 2 ? "Side by side" : `Pick two to compare (${picked.size})`);
  };
  changed();
  const heads = ["", "status", "run", "verdict", "steps", "spend", "evidence", "started"];
  const table = h(
    "table.list",
    h(
      "thead",
      h(
        "tr",
        heads.map((name) => h(["steps", "spend"].includes(name) ? "th.figure" : "th", name)),
      ),
    ),
    h(
      "tbody",
      groups.get(chosen).map((run) => runRow(run, changed)),
    ),
  );
  const move = (by) => () => {
    const links = [...table.querySelectorAll("td.name a")];
    links[Math.max(0, links.indexOf(document.activeElement) + by)]?.focus();
  };
  const sweeps = DATA.sweeps.map((sweep, number) =>
    h(
      "div.card",
      h("a", { href: link("sweep", number) }, h("strong", "Sweep "), sweep.title),
      verdictCounts(sweep),
    ),
  );
  const written = h("p.dim", `Runs are shown as of ${formatTime(DATA.written)}, when this page was written.`);
  return {
    title: "Runs",
    address: link("runs"),
    body: h("div.page", sweeps, h("div.bar", chips, button), table, written),
    keys: [
      [["ArrowDown", "j"], "↓ j", "next", move(1)],
      [["ArrowUp", "k"], "↑ k", "previous", move(-1)],
      [[], "Enter", "open"],
    ],
  };
}
