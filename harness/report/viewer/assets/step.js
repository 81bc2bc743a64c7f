// Renders one step, both as a line of the timeline and in the detail pane.

// Returns the class and the words of each label in a step's line.
function stepMarks(step) {
  const files = step.files?.length ?? step.changes?.length;
  return [
    step.fault && ["badge.fatal.fault", step.fault.split("@")[0]],
    step.paidBefore != null && ["badge.bad", "paid again"],
    step.effect && ["badge.warn", step.effect.role],
    files && ["badge.warn", count(files, "change")],
    step.evidence &&
      step.evidence !== "recorded" && [`evidence.${EVIDENCE[step.evidence][0]}`, step.evidence],
  ].filter(Boolean);
}

function stepLine(step) {
  return [
    h("span.number", step.index),
    h(
      "span.words",
      h(
        "span.title",
        h(`span.kind.${step.kind === "model" ? "model" : "tool"}`, step.kind),
        " ",
        step.parent != null && h("span.dim", `in ${step.parent} `),
        step.title,
        stepMarks(step).map(([classes, words]) => [" ", h(`span.${classes}`, words)]),
      ),
      h("span.outline", step.outline),
    ),
  ];
}

function endLine(run) {
  return [
    h("span.number"),
    h("span.words", h("span.title", statusLabel(run)), h("span.outline", run.reason)),
  ];
}

function block(label, text, query, kind = "") {
  return h(
    `div.block.${kind}`,
    h("div.label", label),
    h("pre", text ? highlight(text, query) : h("i", "empty")),
  );
}

function messageBlock(message, position, query, isUnmatched) {
  const call = message.role === "call" ? `calls ${message.name}` : message.role;
  const label = [
    `${position} · ${message.error ? "error" : call}`,
    message.id && h("span.dim", ` ${message.id}`),
  ];
  return block(
    [label, isUnmatched && " · only on this side"],
    textOf(message.text),
    query,
    isUnmatched ? "apart" : "message",
  );
}

// Shows the messages that are new at this step or that the other run lacks. The rest are collapsed.
function messageBlocks(messages, query, other) {
  const messageKey = (message) => `${message.role} ${message.name} ${message.text}`;
  const otherKeys = other && new Set(messagesOf(other).map(messageKey));
  const isUnmatched = (position) => otherKeys && !otherKeys.has(messageKey(messages[position]));
  const build = (position) => messageBlock(messages[position], position, query, isUnmatched(position));
  const groups = [];
  messages.forEach((message, position) => {
    if (message.isNew || isUnmatched(position)) groups.push(position);
    else if (Array.isArray(groups.at(-1))) groups.at(-1).push(position);
    else groups.push([position]);
  });
  const fold = (positions) =>
    collapsible(`${count(positions.length, "message")} sent before`, () => positions.map(build));
  return groups.map((group) => (Array.isArray(group) ? fold(group) : build(group)));
}

function requestSection(step, query, other) {
  const [body, route, messages] = [textOf(step.body), textOf(step.route), messagesOf(step)];
  if (!messages.length) {
    return [h("h3", route ? "Request" : "Arguments"), block(route ?? step.title.split("(")[0], body, query)];
  }
  const isOpen = Boolean((query && searchPattern(query).test(body)) || (other && other.body !== step.body));
  return [
    h("h3", `The model saw ${count(messages.length, "message")}`),
    collapsible("Settings and tools", () => block(route, body, query), isOpen),
    messageBlocks(messages, query, other),
  ];
}

function resultSection(title, [notes, parts], query) {
  const kindOf = (name) => (["raised", "error"].includes(name) ? "raised" : "got");
  return [
    h("h3", title, textOf(notes) && h("span.dim", ` · ${textOf(notes)}`)),
    parts.map(([name, text]) => block(name, textOf(text), query, kindOf(name))),
  ];
}

function effectNotice({ role, key, applied, acknowledged, repeat }) {
  const stages = [
    "attempted",
    applied == null ? "not known to be applied" : applied ? "applied" : "not applied",
    acknowledged ? "acknowledged" : "not acknowledged",
  ];
  const notes = [key && ` · key ${key}`, repeat && " · a repeat that has no further effect"];
  return notice("warn", role, stages.join(" → "), h("span.dim", notes));
}

function stepDetail(run, position, query, other) {
  const step = run.steps[position];
  const isModel = step.kind === "model";
  return [
    h(
      "h2",
      h("a", { href: link("run", run.id, step.index), title: "A link to this step" }, `Step ${step.index}`),
      " ",
      step.title,
    ),
    factList([
      ["at", `${step.at} s`],
      ["took", step.took != null && `${step.took} s`],
      ["tokens in / out", step.tokens?.map(formatCount).join(" / ")],
      ["cost", isModel && dollars(step.cost) + (step.estimated ? " (estimate)" : "")],
      ["spend so far", dollars(cumulativeSpend(run)[position])],
      ["evidence", evidenceBadge(step.evidence)],
    ]),
    step.fault && notice("bad", "fault", highlight(step.fault, query)),
    step.drift && notice("warn", "drift", richText(step.drift)),
    step.paidBefore != null &&
      notice(
        "bad",
        "paid again",
        withStepLinks(`After the restart, this call repeats step ${step.paidBefore}.`, run),
      ),
    step.intent && notice("calm", `${step.intent[0]}'s intent`, highlight(step.intent[1], query)),
    step.effect && effectNotice(step.effect),
    step.changes?.map((change) => notice("warn", "changed", highlight(change, query))),
    requestSection(step, query, other),
    resultSection("The agent got", step.result, query),
    step.truth?.[1].length > 0 && resultSection("Without the fault", step.truth, query),
    fileDiffs("It changed these files", step.files, query),
    reachSection(step.reach, query),
  ];
}

function turnBlocks(run, query) {
  return run.turns.map((turn, at) => {
    const steps = run.steps.slice(turn.start, run.turns[at + 1]?.start);
    const question = questionIn(steps);
    const first = steps.length > 0 && withStepLinks(`, from step ${steps[0].index}`, run);
    return [
      h("h3", `Turn ${turn.number}`, h("span.dim", ` · ${count(steps.length, "step")}`, first)),
      question != null && block("user", question, query, "message"),
      turn.output != null && block("output", turn.output, query, "got"),
    ];
  });
}

function outcomeDetail(run, query) {
  const hasTurnOutputs = run.turns.some((turn) => turn.output != null);
  const asOf = run.status === "running" && `, when this page was written at ${formatTime(DATA.written)}`;
  return [
    h("h2", `Outcome: ${run.status}`),
    h("p.dim", run.reason, asOf),
    run.error && block("raised", run.error, query, "raised"),
    turnBlocks(run, query),
    run.output != null && !hasTurnOutputs && block("output", run.output, query, "got"),
    run.grades.length > 0 && [h("h3", "Grades"), gradeLines(run)],
    fileDiffs(
      "The tools changed these files",
      run.steps.flatMap((step) => step.files ?? []),
      query,
    ),
  ];
}
