// One step: as a line of the timeline, and in full.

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
    h("pre", text ? marked(text, query) : h("i", "empty")),
  );
}

function notice(tone, title, ...body) {
  return h(`div.notice.${tone}`, h("strong", title), " ", body);
}

function messageBlock(message, place, query, isApart) {
  const call = message.role === "call" ? `calls ${message.name}` : message.role;
  const label = [
    `${place} · ${message.error ? "error" : call}`,
    message.id && h("span.dim", ` ${message.id}`),
  ];
  return block(
    [label, isApart && " · only on this side"],
    message.content,
    query,
    isApart ? "apart" : "message",
  );
}

// What is new at this step is open, and so is what the other side lacks. The rest is folded.
function messagesOf(step, query, other) {
  const { messages } = requestOf(step);
  const gist = (message) => `${message.role}\n${message.name}\n${message.content}`;
  const theirs = other && new Set(requestOf(other).messages.map(gist));
  const isApart = (place) => theirs && !theirs.has(gist(messages[place]));
  const build = (place) => messageBlock(messages[place], place, query, isApart(place));
  const fresh = new Set(step.fresh);
  const groups = [];
  messages.forEach((_, place) => {
    if (fresh.has(place) || isApart(place)) groups.push(place);
    else if (Array.isArray(groups.at(-1))) groups.at(-1).push(place);
    else groups.push([place]);
  });
  const fold = (places) => folded(`${count(places.length, "message")} sent before`, () => places.map(build));
  return groups.map((group) => (Array.isArray(group) ? fold(group) : build(group)));
}

function sentBy(step, query, other) {
  const { body, messages } = requestOf(step);
  if (!messages.length) {
    return [
      h("h3", step.route ? "Request" : "Arguments"),
      block(step.route ?? step.title.split("(")[0], body, query),
    ];
  }
  const settings = folded("Settings and tools", () => block(step.route, body, query));
  settings.open = Boolean(
    (query && patternOf(query).test(body)) || (other && requestOf(other).body !== body),
  );
  return [
    h("h3", `The model saw ${count(messages.length, "message")}`),
    settings,
    messagesOf(step, query, other),
  ];
}

function resultOf(title, number, query) {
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

function effectOf({ role, key, applied, acknowledged, repeat }) {
  const stages = [
    "attempted",
    applied == null ? "not known to be applied" : applied ? "applied" : "not applied",
    acknowledged ? "acknowledged" : "not acknowledged",
  ];
  const notes = [key && ` · key ${key}`, repeat && " · a repeat that changes nothing more"];
  return notice("warn", role, stages.join(" → "), h("span.dim", notes));
}

function stepInFull(run, place, query, other) {
  const step = run.steps[place];
  const isModel = step.kind === "model";
  return [
    h(
      "h2",
      h("a", { href: link("run", run.id, step.index), title: "A link to this step" }, `Step ${step.index}`),
      " ",
      step.title,
    ),
    facts([
      ["at", `${step.at} s`],
      ["took", step.took != null && `${step.took} s`],
      ["tokens in / out", step.tokens?.map(figure).join(" / ")],
      ["cost", isModel && dollars(step.cost) + (step.estimated ? " (estimate)" : "")],
      ["spend so far", dollars(spendsOf(run)[place])],
      ["evidence", step.evidence],
    ]),
    step.fault && notice("bad", "fault", marked(step.fault, query)),
    step.drift && notice("odd", "drift", step.drift),
    step.intent && notice("calm", `${step.intent[0]}'s intent`, marked(step.intent[1], query)),
    step.effect && effectOf(step.effect),
    step.changes?.map((change) => notice("warn", "changed", marked(change, query))),
    sentBy(step, query, other),
    resultOf("The agent got", step.result, query),
    DATA.results[step.truth]?.parts.length > 0 && resultOf("Behind the fault", step.truth, query),
  ];
}

function endInFull(run, query) {
  return [
    h("h2", "Outcome ", badge(run.status)),
    h("p", run.reason, run.status === "running" && `, when this page was written at ${when(DATA.written)}`),
    run.error && block("raised", run.error, query, "raised"),
    run.output != null && block("output", run.output, query, "got"),
  ];
}
