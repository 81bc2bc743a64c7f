// Renders one step, both as a line of the timeline and in the detail pane.

function stepLine(step) {
  return [
    h("span.number", step.index),
    h(
      "span.words",
      h(
        "span.title",
        h(`span.kind.${step.kind === "model" ? "model" : "tool"}`, step.kind),
        step.parent != null && h("span.dim", `in ${step.parent} `),
        step.title,
      ),
      h("span.outline", step.outline),
    ),
    h(
      "span.marks",
      step.fault && h("span.badge.fatal.fault", step.fault.split("@")[0]),
      step.effect && h("span.badge.warn", step.effect.role),
      step.changes && h("span.badge.warn", count(step.changes.length, "change")),
      ["stand-in", "stale"].includes(step.evidence) && h("span.badge.odd", step.evidence),
    ),
  ];
}

function block(label, text, query, kind = "") {
  return h(
    `div.block.${kind}`,
    h("div.label", label),
    h("pre", text ? highlight(text, query) : h("i", "empty")),
  );
}

function notice(tone, title, ...body) {
  return h(`div.notice.${tone}`, h("strong", title), " ", body);
}

function messageBlock(message, position, query, isUnmatched) {
  const call = message.role === "call" ? `calls ${message.name}` : message.role;
  const label = [
    `${position} · ${message.error ? "error" : call}`,
    message.id && h("span.dim", ` ${message.id}`),
  ];
  return block(
    [label, isUnmatched && " · only on this side"],
    message.content,
    query,
    isUnmatched ? "apart" : "message",
  );
}

// Shows the messages that are new at this step or that the other run lacks. The rest are collapsed.
function messageBlocks(step, query, other) {
  const { messages } = requestOf(step);
  const messageKey = (message) => `${message.role}\n${message.name}\n${message.content}`;
  const otherKeys = other && new Set(requestOf(other).messages.map(messageKey));
  const isUnmatched = (position) => otherKeys && !otherKeys.has(messageKey(messages[position]));
  const build = (position) => messageBlock(messages[position], position, query, isUnmatched(position));
  const fresh = new Set(step.fresh);
  const groups = [];
  messages.forEach((_, position) => {
    if (fresh.has(position) || isUnmatched(position)) groups.push(position);
    else if (Array.isArray(groups.at(-1))) groups.at(-1).push(position);
    else groups.push([position]);
  });
  const fold = (positions) =>
    collapsible(`${count(positions.length, "message")} sent before`, () => positions.map(build));
  return groups.map((group) => (Array.isArray(group) ? fold(group) : build(group)));
}

function requestSection(step, query, other) {
  const { body, messages } = requestOf(step);
  if (!messages.length) {
    return [
      h("h3", step.route ? "Request" : "Arguments"),
      block(step.route ?? step.title.split("(")[0], body, query),
    ];
  }
  const settings = collapsible("Settings and tools", () => block(step.route, body, query));
  settings.open = Boolean(
    (query && searchPattern(query).test(body)) || (other && requestOf(other).body !== body),
  );
  return [
    h("h3", `The model saw ${count(messages.length, "message")}`),
    settings,
    messageBlocks(step, query, other),
  ];
}

function resultSection(title, number, query) {
  const { notes, parts } = DATA.results[number];
  return [
    h(
      "h3",
      title,
      h(
        "span.dim",
        notes.map((note) => ` · ${note}`),
      ),
    ),
    parts.map(([name, text]) =>
      block(name, text, query, ["raised", "error"].includes(name) ? "raised" : "got"),
    ),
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
      ["evidence", step.evidence],
    ]),
    step.fault && notice("bad", "fault", highlight(step.fault, query)),
    step.drift && notice("odd", "drift", step.drift),
    step.intent && notice("calm", `${step.intent[0]}'s intent`, highlight(step.intent[1], query)),
    step.effect && effectNotice(step.effect),
    step.changes?.map((change) => notice("warn", "changed", highlight(change, query))),
    requestSection(step, query, other),
    resultSection("The agent got", step.result, query),
    DATA.results[step.truth]?.parts.length > 0 && resultSection("Without the fault", step.truth, query),
  ];
}

function outcomeDetail(run, query) {
  return [
    h("h2", "Outcome ", badge(run.status)),
    h(
      "p",
      run.reason,
      run.status === "running" && `, when this page was written at ${formatTime(DATA.written)}`,
    ),
    run.error && block("raised", run.error, query, "raised"),
    run.output != null && block("output", run.output, query, "got"),
  ];
}
