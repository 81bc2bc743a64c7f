// The view of a sweep: a grid with a row for each step and a column for each fault.

const COLUMN_WIDTH = 23;
const HEADINGS_WIDTH = 240;

function sweepCounts(sweep) {
  const cells = sweep.rows.flatMap((row) => Object.values(row.cells));
  const states = cells.map((cell) => cell.state);
  const weaker = Map.groupBy(
    cells.filter((cell) => cell.evidence !== "recorded"),
    (cell) => cell.evidence,
  );
  const { clean } = sweep;
  return h(
    "div.badges",
    sweep.failed && ![...states, clean?.state].includes("failed") && badge("failed", "the sweep failed"),
    clean && runLink(clean.run, badge(clean.state, `clean run: ${stateWords(clean.state)}`)),
    countBadges(countStates(states)),
    [...weaker].map(([name, same]) => h("span.dim", evidenceBadge(name), ` in ${formatCount(same.length)}`)),
    sweep.note && h("span.dim", sweep.note),
  );
}

function gridCell(cell, column, caption) {
  if (!cell) return h("td");
  const [tone, sign] = stateStyle(cell.state);
  const words = [cell.scenario, stateWords(cell.state), cell.note, `evidence: ${cell.evidence}`];
  const label = escapeHidden(words.filter(Boolean).join(" · "));
  const showCaption = () => setChildren(caption, label);
  const attributes = {
    href: cell.run && link("run", cell.run),
    tabindex: 0,
    "aria-label": label,
    "data-scenario": cell.scenario,
    "data-state": cell.state,
    "data-evidence": cell.evidence,
    "data-column": escapeHidden(column),
    focus: showCaption,
    mouseenter: showCaption,
  };
  return h("td", h(`a.cell.${tone}`, attributes, sign));
}

// Moves the focus to the nearest cell in that direction.
function moveInGrid(table, down, right) {
  const from = document.activeElement.closest("td");
  if (!from) return table.querySelector("a.cell")?.focus();
  let [row, column] = [from.parentNode.rowIndex, from.cellIndex];
  for (let next; (next = table.rows[(row += down)]?.cells[(column += right)]);) {
    if (next.querySelector("a.cell")) return next.firstChild.focus();
  }
}

function sweepView(number) {
  const sweep = DATA.sweeps[Number(number)];
  if (!sweep) return notFoundView(`sweep ${number}`);
  const caption = h(
    "p.caption",
    "Click a cell to open its run. A fault with + also applies to retries and later calls. ",
    "A dashed cell does not rest on the recording alone.",
  );
  const rows = sweep.rows.map((row) =>
    h(
      "tr",
      h(
        "th",
        { scope: "row" },
        h("span.number", row.step ?? ""),
        row.site,
        row.then && h("span.dim", `, then ${row.then}`),
      ),
      sweep.columns.map((column) => gridCell(row.cells[column], column, caption)),
    ),
  );
  const columns = sweep.columns.map((column) => h("th", { scope: "col" }, h("span", column)));
  const table = h("table.grid", h("thead", h("tr", h("th", "step"), columns)), h("tbody", rows));
  const moves = { ArrowDown: [1, 0], ArrowUp: [-1, 0], ArrowRight: [0, 1], ArrowLeft: [0, -1] };
  return {
    title: sweep.title,
    body: h("div.sweep", h("h1", sweep.title), sweepCounts(sweep), h("div.scroll", table), caption),
    // Where the columns do not fit, each row becomes a list of named cells.
    resized: () =>
      table.classList.toggle("wrapped", innerWidth < HEADINGS_WIDTH + COLUMN_WIDTH * columns.length),
    keys: [
      [Object.keys(moves), "← ↑ ↓ →", "move", (key) => moveInGrid(table, ...moves[key])],
      [[], "Enter", "open"],
    ],
  };
}
