// What a tool did outside the agent: the diffs of the files that it changed, and what it reached.

const SHOWN_ACCESSES = 10;
const SHOWN_FILES = 10;

function diffLine(line, query) {
  const kind = { "+": "ins", "-": "del", "@": "span.dim" }[line[0]] ?? "span";
  return h(kind, highlight(line, query));
}

// Each file is [its heading, the number of the text of its unified diff].
function fileDiffs(title, files, query) {
  if (!files?.length) return null;
  const build = ([heading, diff]) => {
    const lines = textOf(diff) ? textOf(diff).split("\n") : [];
    return h(
      "div.block.diff",
      h("div.label", highlight(heading, query)),
      lines.length > 0 &&
        h(
          "pre",
          lines.map((line) => diffLine(line, query)),
        ),
    );
  };
  const rest = files.slice(SHOWN_FILES);
  return [
    h("h3", title),
    files.slice(0, SHOWN_FILES).map(build),
    rest.length > 0 && collapsible(count(rest.length, "more file"), () => rest.map(build), Boolean(query)),
  ];
}

function reachSection(reach, query) {
  if (!reach || !(reach.accesses.length || reach.gaps.length || reach.changedNothing)) return null;
  const list = (accesses) =>
    h(
      "ul.members",
      accesses.map(([words, isRefused]) =>
        h("li", isRefused && [h("span.badge.calm", "refused by the sandbox"), " "], highlight(words, query)),
      ),
    );
  const rest = reach.accesses.slice(SHOWN_ACCESSES);
  return [
    h(
      "h3",
      "It reached",
      h("span.dim", reach.recorded && " · while recording", reach.changedNothing && " · changed nothing"),
    ),
    list(reach.accesses.slice(0, SHOWN_ACCESSES)),
    rest.length > 0 && collapsible(`${formatCount(rest.length)} more`, () => list(rest), Boolean(query)),
    reach.gaps.map((gap) => notice("odd", "Not observed:", gap)),
  ];
}
