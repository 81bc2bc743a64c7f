// The chart of cumulative spend at each step, with the limit on it.

// Returns the running total after each step, up to the first call whose cost is unknown.
function cumulativeSpend(run) {
  const sums = [];
  for (const step of run.steps) {
    if (step.cost == null) break;
    sums.push((sums.at(-1) ?? 0) + step.cost);
  }
  return sums;
}

// The lowest limit is the one that counts.
function spendCaption(run, sums) {
  const limits = run.limits.map(([name, amount]) => `the ${name} of ${dollars(amount)}`);
  const [limit = "no limit"] = limits;
  if (sums.length < run.steps.length) return `unknown from step ${run.steps[sums.length].index}; ${limit}`;
  if (!run.limits[0]?.[1]) return `${run.spend}; ${limit}`;
  const share = (100 * (sums.at(-1) ?? 0)) / run.limits[0][1];
  return `${run.spend}, ${Number(share.toPrecision(3))}% of ${limit}`;
}

// Returns the chart, and a function that moves its cursor. `onPick` is called with the step that is clicked.
function spendCurve(runs, onPick) {
  const curves = runs.map(cumulativeSpend);
  const width = Math.max(1, ...runs.map((run) => run.steps.length));
  const ceilings = [...new Set(runs.map((run) => run.limits[0]?.[1]).filter((ceiling) => ceiling != null))];
  const highest = Math.max(...curves.map((sums) => sums.at(-1) ?? 0), ...ceilings);
  const y = (amount) => 99 - (92 * amount) / (highest || 1);
  const verticalLine = (x, kind) => svg("line", { class: kind, x1: x, x2: x, y1: 0, y2: 100 });
  const cursor = svg("rect", { class: "cursor", width: 0, height: 100 });
  const click = (event) => {
    const box = plot.getBoundingClientRect();
    onPick?.(Math.floor(((event.clientX - box.left) / box.width) * width));
  };
  const lines = curves.map((sums, side) => {
    const rises = sums.map((sum, position) => `H${position + 0.5}V${y(sum)}`);
    const path = `M0 99${rises.join("")}H${sums.length}`;
    return [
      runs.length === 1 && svg("path", { class: "area", d: `${path}V99Z` }),
      svg("path", { class: `curve side${side}`, d: path }),
    ];
  });
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${width} 100`, preserveAspectRatio: "none", "aria-hidden": "true", click },
    cursor,
    lines,
    runs.map((run) =>
      run.steps.map((step, position) => step.fault && verticalLine(position + 0.5, "faulted")),
    ),
    ceilings.map((at) => svg("line", { class: "ceiling", x1: 0, x2: width, y1: y(at), y2: y(at) })),
  );
  const captions = runs.map((run, side) =>
    h(`span.side${side}`, runs.length > 1 ? `${"AB"[side]}: ` : "Spend ", spendCaption(run, curves[side])),
  );
  const axis = h("div.axis", h("span", dollars(highest)), h("span", "$0"));
  const moveTo = (position) =>
    fill(cursor, { x: position, width: position < runs[0].steps.length ? 1 : 0 }, []);
  return [h("figure.spend", h("figcaption", captions), highest > 0 && [axis, plot]), moveTo];
}
