// The view of two runs side by side. They are aligned, so an extra step in one does not shift the rest.

const MAX_SHIFT = 300;

// A step's `ids` identify its target, its request, the new content of that request, and its reply.
function similarity({ ids: a }, { ids: b }) {
  return a[0] !== b[0] ? 0 : 1 + 2 * (a[2] === b[2]) + (a[3] === b[3]);
}

// Returns the best alignment as pairs of positions, with null where a run has no matching step.
// It keeps near the line from the first steps to the last, so that its time grows linearly.
function align(a, b) {
  const reach = MAX_SHIFT + Math.ceil(b.length / Math.max(1, a.length));
  const firstOf = (i) => Math.max(0, Math.floor((i * b.length) / Math.max(1, a.length)) - reach);
  const rows = Array.from({ length: a.length + 1 }, () => new Uint32Array(Math.min(b.length, 2 * reach) + 1));
  const best = (i, j) => rows[i][j - firstOf(i)] ?? 0;
  for (let i = a.length - 1; i >= 0; i--) {
    const first = firstOf(i);
    for (let j = Math.min(b.length - 1, first + 2 * reach); j >= first; j--) {
      rows[i][j - first] = Math.max(
        best(i + 1, j),
        best(i, j + 1),
        best(i + 1, j + 1) + similarity(a[i], b[j]),
      );
    }
  }
  const pairs = [];
  for (let i = 0, j = 0; i < a.length || j < b.length;) {
    const score = i < a.length && j < b.length ? similarity(a[i], b[j]) : 0;
    if (score && best(i, j) === best(i + 1, j + 1) + score) pairs.push([i++, j++]);
    else if (i < a.length && (j === b.length || best(i, j) === best(i + 1, j))) pairs.push([i++, null]);
    else pairs.push([null, j++]);
  }
  return pairs;
}

// Labels each pair "same", "differs" or "carried". "carried" means that the runs diverged earlier,
// and that the requests differ only in the history that they resend.
function classifyPairs(runs, pairs) {
  let diverged = false;
  return pairs.map((pair) => {
    const [a, b] = pair.map((position, side) => runs[side].steps[position]?.ids);
    if (a && b && a[1] === b[1] && a[3] === b[3]) return "same";
    if (a && b && diverged && a[2] === b[2] && a[3] === b[3]) return "carried";
    diverged = true;
    return "differs";
  });
}

// Returns the effects that each run applied. A cassette may not say which of its calls are effects, so there
// a call counts if the other run has it as one.
function appliedEffects(runs) {
  const targets = new Set(
    runs.flatMap((run) => run.steps.filter((step) => step.effect).map((step) => step.ids[0])),
  );
  const isApplied = (run, step) =>
    step.effect
      ? step.effect.applied && !step.effect.repeat
      : run.mode === "cassette" && targets.has(step.ids[0]);
  return runs.map((run) => run.steps.filter((step) => isApplied(run, step)));
}

// Names the parts of the outcome in which two runs differ.
function outcomeDifferences(runs, effects) {
  const failedChecks = (run) => run.findings.filter(({ tone }) => tone !== "warn").map(({ title }) => title);
  const hasTests = runs.every((run) => run.test);
  const areCassettes = runs.every((run) => run.mode === "cassette");
  const parts = {
    verdict: (run) => [hasTests && run.state, FAILING.includes(run.state), failedChecks(run).sort()],
    status: (run) => run.status,
    error: (run) => run.error,
    output: (run) => run.output,
    effects: (_, side) => effects[side].map((step) => step.ids[1]),
    // Two cassettes may not say whether these are effects, so they cannot be ignored.
    "tool calls": (run) =>
      areCassettes && run.steps.filter((step) => step.undeclared).map((step) => step.ids[1]),
    files: (run) => run.steps.flatMap((step) => step.files ?? []),
  };
  const differs = (partOf) => new Set(runs.map((run, side) => JSON.stringify(partOf(run, side)))).size > 1;
  return Object.keys(parts).filter((name) => differs(parts[name]));
}

function pairTable(runs, effects) {
  const calls = (run, isModel) => run.steps.filter((step) => (step.kind === "model") === isModel).length;
  const cellsOf = (side) => {
    const run = runs[side];
    const hasNoKnownEffects = run.steps.some((step) => step.undeclared) && effects.every((steps) => !steps.length);
    return [
      [
        h(`strong.side.side${side}`, "AB"[side]),
        " ",
        runLink(run.id, run.scenario ?? shortName(nameOf(run))),
      ],
      resultBadge(run),
      calls(run, true),
      calls(run, false),
      hasNoKnownEffects ? "unknown" : effects[side].length,
      run.rework ?? "none",
    ];
  };
  return table(["name", "result", "model calls#", "tool calls#", "effects#", "rework#"], [0, 1], cellsOf);
}

function pairedOutcome(run, effects) {
  const lines = effects.map((step) => h("li", withStepLinks(`step ${step.index}`, run), ` ${step.title}`));
  return [
    outcomeDetail(run),
    lines.length > 0 && [h("h3", `${count(lines.length, "effect")} applied`), h("ul.members", lines)],
    runFindings(run),
  ];
}

function pairView(first, second, wanted) {
  const runs = [RUNS.get(first), RUNS.get(second)];
  if (!runs.every(Boolean)) return notFoundView(`run ${runs[0] ? second : first}`);
  if (first === second) return runView(first);
  const pairs = align(runs[0].steps, runs[1].steps);
  const kinds = classifyPairs(runs, pairs);
  const firstDifference = kinds.indexOf("differs");
  const effects = appliedEffects(runs);
  const differences = outcomeDifferences(runs, effects);
  kinds.push(differences.length ? "differs" : "same");
  const signs = {
    same: ["=", "The same"],
    carried: ["≈", "Only what was sent before differs"],
    differs: ["≠", "They differ"],
  };
  const between = runs.map(linesBetweenSteps);
  const items = kinds.map((kind, position) => {
    const [a, b] = runs.map((run, side) => {
      const at = pairs[position] ? pairs[position][side] : run.steps.length;
      if (at === null) return h("div");
      return h(
        "div",
        between[side](at),
        h("div.step", run.steps[at] ? stepLine(run.steps[at]) : endLine(run)),
      );
    });
    return h(`li.pair.${kind}`, a, h("span.sign", { title: signs[kind][1] }, signs[kind][0]), b);
  });
  const details = runs.map(() => h("section.detail", { tabindex: 0 }));
  const show = (position) => {
    const pair = pairs[position];
    runs.forEach((run, side) => {
      const other = pair && runs[1 - side].steps[pair[1 - side]];
      let content = h("p.dim", `${"AB"[side]} has no such step.`);
      if (!pair) content = pairedOutcome(run, effects[side]);
      else if (pair[side] !== null)
        content = stepDetail(run, pair[side], "", kinds[position] !== "same" && other);
      setChildren(details[side], h(`strong.side.side${side}`, "AB"[side]), content);
      details[side].scrollTop = 0;
      reveal(details[side].querySelector(".apart"), details[side]);
    });
    replaceAddress(link("pair", first, second, position));
  };
  const [choose, keys] = stepper(items, show, [
    ["d", "next difference", (position) => kinds[position] === "differs"],
  ]);
  const where = pairs[firstDifference]?.flatMap((position, side) =>
    position === null ? [] : `step ${runs[side].steps[position].index} of ${"AB"[side]}`,
  );
  const opening = where ? `They diverge at ${where.join(", ")}` : "Every step is the same";
  const ending = differences.length
    ? `differs in its ${new Intl.ListFormat("en-GB").format(differences)}`
    : "is the same";
  const about = h("div.about", h("h1", `${opening}. The outcome ${ending}.`), pairTable(runs, effects));
  return {
    title: "Side by side",
    body: h(
      "div.run",
      h("div.head", about, spendCurve(runs)[0]),
      h("div.panes.paired", timelineOf(items), details),
    ),
    keys,
    shown: () => choose(/^\d+$/.test(wanted) ? Number(wanted) : kinds.indexOf("differs")),
  };
}
