// The view of a sweep: a grid with a row for each step and a column for each fault.

function stateOf(cell) {
  return cell.recovery ?? cell.verdict;
}

function verdictCounts(sweep) {
  const groups = Map.groupBy(
    sweep.rows.flatMap((row) => Object.values(row.cells)),
    stateOf,
  );
  const order = ["fail", "died", "inconclusive", "recovered", "failed cleanly", "failed half-way"];
  const states = new Set([...order.filter((state) => groups.has(state)), ...groups.keys()]);
  const words = (state) => (groups.get(state)[0].recovery ? `pass: ${state}` : state);
  const clean = sweep.clean && badge(sweep.clean.verdict, `clean run: ${sweep.clean.verdict}`);
  return h(
    "div.badges",
    sweep.clean?.run ? h("a", { href: link("run", sweep.clean.run) }, clean) : clean,
    [...states].map((state) => badge(state, `${groups.get(state).length} ${words(state)}`)),
  );
}

function gridCell(cell, caption) {
  if (!cell) return h("td");
  const [tone, sign] = stateStyle(stateOf(cell));
  const words = escapeHidden(`${cell.scenario} · ${cell.verdict}${cell.note ? `: ${cell.note}` : ""}`);
  const showCaption = () => setChildren(caption, words);
  const attributes = {
    href: cell.run && link("run", cell.run),
    tabindex: 0,
    "aria-label": words,
    "data-scenario": cell.scenario,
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
    "Click a cell to open its run. A fault with + also applies to retries and later calls.",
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
      sweep.columns.map((column) => gridCell(row.cells[column], caption)),
    ),
  );
  const columns = sweep.columns.map((column) => h("th", { scope: "col" }, h("span", column)));
  const table = h("table.grid", h("thead", h("tr", h("th", "step"), columns)), h("tbody", rows));
  const moves = { ArrowDown: [1, 0], ArrowUp: [-1, 0], ArrowRight: [0, 1], ArrowLeft: [0, -1] };
  return {
    title: sweep.title,
    body: h(
      "div.sweep",
      h("h1", sweep.title),
      verdictCounts(sweep),
      sweep.note && h("p.dim", sweep.note),
      h("div.scroll", table),
      caption,
    ),
    keys: [
      [Object.keys(moves), "← ↑ ↓ →", "move", (key) => moveInGrid(table, ...moves[key])],
      [[], "Enter", "open"],
    ],
  };
}
