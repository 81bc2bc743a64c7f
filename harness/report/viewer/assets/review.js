// The review of a pull request, from `harness diff --baseline`.

function cassetteLink({ path, runs }) {
  const present = runs.filter(Boolean);
  if (!present.length) return path;
  return h("a.item", { href: link(present.length === 2 ? "pair" : "run", ...present) }, path);
}

function reviewItem({ text, files }, isAlarming) {
  const fileLink = (path) => {
    const cassette = DATA.review.cassettes.find((other) => other.path === path);
    return cassette ? cassetteLink(cassette) : path;
  };
  const list = () =>
    h(
      "ul.members",
      files.map((path) => h("li", fileLink(path))),
    );
  return h(
    `article.finding.${isAlarming ? "bad" : "plain"}`,
    messageText(text),
    files.length > 3
      ? collapsible(`In ${count(files.length, "cassette")}`, list)
      : files.length > 0 && list(),
  );
}

function reviewSection({ title, items, advice, alarming }) {
  const cards = (some) => some.map((item) => reviewItem(item, alarming));
  const rest = items.slice(SHOWN_FINDINGS);
  return [
    h("h2", title),
    cards(items.slice(0, SHOWN_FINDINGS)),
    rest.length > 0 && collapsible(`${formatCount(rest.length)} more`, () => cards(rest)),
    advice &&
      h(
        "p.dim",
        advice.split("`").map((piece, position) => (position % 2 ? h("code", piece) : piece)),
      ),
  ];
}

function reviewView() {
  if (!DATA.review) return notFoundView("review");
  const { against, headline, spend, sections, cassettes } = DATA.review;
  const alarms = sections.filter((section) => section.alarming);
  const cellsOf = (cassette) => [
    cassette.change,
    cassetteLink(cassette),
    ...[0, 1, 2, 3].map((at) =>
      [...new Set(cassette.totals.filter(Boolean).map((side) => side[at]))].join(" → "),
    ),
  ];
  const headings = ["change", "name", "agent", "model calls#", "tool calls#", "spend#"];
  const body = h(
    "div.page.narrow",
    h(
      `section.overall.${alarms.length ? "bad" : "plain"}`,
      h("h1", headline[0].toUpperCase() + headline.slice(1, -1)),
      h(
        "div.badges",
        alarms.map((section) => h("span.badge.fatal", section.title)),
      ),
      spend && h("p", spend),
      h("p.session", `Against ${against}. This compares recordings, and runs no test.`),
    ),
    sections.map(reviewSection),
    cassettes.length > 0 && [h("h2", "Cassettes"), table(headings, cassettes, cellsOf)],
  );
  return { title: "Review", address: link("review"), body, keys: itemKeys(body) };
}
