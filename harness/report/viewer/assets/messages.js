// Renders the harness's own messages and commands. Recorded text does not come here: it is shown as it is.

const WORD_DIFF = /(\[-.*?-\]|\{\+.*?\+\})/;
const STEP_NUMBERS = /(\b[Ss]teps? \d+(?:(?:, | and | to )\d+)*)\b/;
const SHOWN_LINES = 12;

// Links each step that the text names, if the run has it.
function withStepLinks(text, run) {
  if (!run) return text;
  const toLink = (number) =>
    run.steps.some((step) => step.index === Number(number))
      ? h("a.to-step", { href: link("run", run.id, number), "aria-label": `step ${number}` }, number)
      : number;
  return text
    .split(STEP_NUMBERS)
    .map((piece, position) =>
      position % 2 ? piece.split(/(\d+)/).map((part, at) => (at % 2 ? toLink(part) : part)) : piece,
    );
}

// Turns [-old-]{+new+} into a coloured diff.
function richText(text, run) {
  return text.split(WORD_DIFF).map((piece, position) => {
    if (position % 2 === 0) return withStepLinks(piece, run);
    return h(piece.startsWith("[") ? "del" : "ins", piece.slice(2, -2));
  });
}

function messageText(text, run) {
  if (!text) return null;
  const lines = text.split("\n");
  const pre = (some) => h("pre.message-text", richText(some.join("\n"), run));
  if (lines.length <= SHOWN_LINES + 3) return pre(lines);
  const rest = lines.slice(SHOWN_LINES);
  return [pre(lines.slice(0, SHOWN_LINES)), collapsible(count(rest.length, "more line"), () => pre(rest))];
}

// Shows a command with a button that copies it. If the browser refuses, the command is left selected.
function commandLine([label, command]) {
  const code = h("code", command);
  const click = async () => {
    getSelection().selectAllChildren(code);
    const copied = await navigator.clipboard?.writeText(code.textContent).then(
      () => true,
      () => false,
    );
    setChildren(button, copied ? "Copied" : "Selected");
  };
  const button = h("button", { type: "button", click }, "Copy");
  return h("div.command", h("span.dim", label), code, button);
}

function notice(tone, title, ...body) {
  return h(`div.notice.${tone}`, h("strong", title), " ", body);
}
