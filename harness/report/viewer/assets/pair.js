// The view of two runs side by side. They are aligned, so an extra step in one does not shift the rest.

// A step's `ids` identify its target, its request, the new content of that request, and its reply.
function similarity({ ids: a }, { ids: b }) {
  return a[0] !== b[0] ? 0 : 1 + 2 * (a[2] === b[2]) + (a[3] === b[3]);
}

// Returns the best alignment as pairs of positions, with null where a run has no matching step.
function align(a, b) {
  const best = Array.from({ length: a.length + 1 }, () => new Uint32Array(b.length + 1));
  for (let i = a.length - 1; i >= 0; i--) {
    for (let j = b.length - 1; j >= 0; j--) {
      best[i][j] = Math.max(best[i + 1][j], best[i][j + 1], best[i + 1][j + 1] + similarity(a[i], b[j]));
    }
  }
  const pairs = [];
  for (let i = 0, j = 0; i < a.length || j < b.length;) {
    const score = i < a.length && j < b.length ? similarity(a[i], b[j]) : 0;
    if (score && best[i][j] === best[i + 1][j + 1] + score) pairs.push([i++, j++]);
    else if (i < a.length && best[i][j] === best[i + 1][j]) pairs.push([i++, null]);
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

function pairTable(runs) {
  const calls = (run, isModel) => run.steps.filter((step) => (step.kind === "model") === isModel).length;
  const effects = (run) =>
    run.mode === "cassette"
      ? "unknown"
      : run.steps.filter((step) => step.effect?.applied && !step.effect.repeat).length;
  const row = (run, side) =>
    h(
      "tr",
      h(`th.side${side}`, "AB"[side]),
      h(
        "td.name",
        h("a", { href: link("run", run.id) }, run.scenario ?? shortName(nameOf(run))),
        h("code", formatTime(run.started).slice(5)),
      ),
      h("td", badge(run.status)),
      [calls(run, true), calls(run, false), effects(run), run.tokens.map(formatCount).join(" / ")].map((cell) =>
        h("td.figure", cell),
      ),
    );
  const figures = ["model calls", "tool calls", "effects", "tokens in / out"].map((name) =>
    h("th.figure", name),
  );
  return h("table.list", h("tr", h("th"), h("th", "run"), h("th", "status"), figures), runs.map(row));
}

function pairView(first, second, wanted) {
  const runs = [RUNS.get(first), RUNS.get(second)];
  if (!runs.every(Boolean)) return notFoundView(`run ${runs[0] ? second : first}`);
  const pairs = align(runs[0].steps, runs[1].steps);
  const kinds = classifyPairs(runs, pairs);
  const firstDifference = kinds.indexOf("differs");
  const sameEnd = ["status", "output"].every((name) => runs[0][name] === runs[1][name]);
  kinds.push(sameEnd ? "same" : "differs");
  const signs = {
    same: ["=", "The same"],
    carried: ["≈", "Only what was sent before differs"],
    differs: ["≠", "They differ"],
  };
  const items = kinds.map((kind, position) => {
    const [a, b] = runs.map((run, side) => {
      const step = run.steps[pairs[position]?.[side]];
      return h("div.step", pairs[position] ? step && stepLine(step) : [h("span.number"), badge(run.status)]);
    });
    return h(`li.pair.${kind}`, a, h("span.sign", { title: signs[kind][1] }, signs[kind][0]), b);
  });
  const details = runs.map(() => h("section.detail", { tabindex: 0 }));
  const show = (position) => {
    const pair = pairs[position];
    runs.forEach((run, side) => {
      const other = pair && runs[1 - side].steps[pair[1 - side]];
      if (!pair) setChildren(details[side], outcomeDetail(run));
      else if (pair[side] === null) setChildren(details[side], h("p.dim", `${"AB"[side]} has no such step.`));
      else setChildren(details[side], stepDetail(run, pair[side], "", kinds[position] !== "same" && other));
      details[side].scrollTop = 0;
      details[side].querySelector(".apart")?.scrollIntoView({ block: "nearest" });
    });
    history.replaceState(null, "", link("pair", first, second, position));
  };
  const [choose, keys] = stepper(items, show, [
    ["d", "next difference", (position) => kinds[position] === "differs"],
  ]);
  const where = pairs[firstDifference]?.flatMap((position, side) =>
    position === null ? [] : `step ${runs[side].steps[position].index} of ${"AB"[side]}`,
  );
  const opening = where ? `They diverge at ${where.join(", ")}` : "Every step is the same";
  const verdict = `${opening}. The outcome ${sameEnd ? "is the same" : "differs"}.`;
  const head = h("div.head", h("div.about", h("h1", verdict), pairTable(runs)), spendCurve(runs)[0]);
  return {
    title: "Side by side",
    body: h("div.run", head, h("div.panes.paired", h("ol.timeline", items), details)),
    keys,
    shown: () => choose(/^\d+$/.test(wanted) ? Number(wanted) : kinds.indexOf("differs")),
  };
}
