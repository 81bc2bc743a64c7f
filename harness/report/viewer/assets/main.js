// Routing, keyboard shortcuts and the theme. The URL's hash selects the view, so every view can be linked to.

// A view returns its `title`, `body` and `keys`, and may have `address`, `query`, `shown` and `resized`.
const VIEWS = new Map([
  ["result", overviewView],
  ["tests", testsView],
  ["runs", runsView],
  ["run", runView],
  ["pair", pairView],
  ["sweep", sweepView],
  ["dataset", datasetView],
  ["review", reviewView],
  ["search", searchView],
]);
const MAX_EXTRA_TABS = 2;
const searchBox = document.getElementById("search");
const COMMON_KEYS = [
  [["/"], "/", "search", () => searchBox.select()],
  [["o"], "o", "overview", () => (location.hash = link())],
  [["r"], "r", "runs", () => (location.hash = link("runs"))],
  [["t"], "t", "light / dark", switchTheme],
];
let view;
let keys = [];

function notFoundView(what) {
  const body = h(
    "div.page",
    h("h1", `This page has no ${what}.`),
    h("a", { href: link("runs") }, "See all runs"),
  );
  return { title: "Not found", body, keys: [] };
}

function firstView() {
  if (DATA.review) return reviewView();
  return DATA.runs.length === 1 && !DATA.overall.sessions.length ? runView(DATA.runs[0].id) : overviewView();
}

function viewAt(hash) {
  let name, parts;
  try {
    [name, ...parts] = hash.split("/").slice(1).map(decodeURIComponent);
  } catch {
    return notFoundView(`address ${hash}`);
  }
  if (!name) return firstView();
  return VIEWS.has(name) ? VIEWS.get(name)(...parts) : notFoundView(`address ${hash}`);
}

// The first tab carries the overall result into every view.
// Where there are many sweeps and data sets, only the open one has a tab.
function tabLinks() {
  const isHere = (href) => `${view.address ?? location.hash}/`.startsWith(`${href}/`);
  const { state, title } = DATA.overall;
  const extra = [
    ...DATA.datasets.map((dataset, number) => [
      link("dataset", number),
      `Data set: ${shortName(dataset.test)}`,
    ]),
    ...DATA.sweeps.map((sweep, number) => [link("sweep", number), `Sweep: ${shortName(sweep.title)}`]),
  ];
  const tabs = [
    DATA.review ? [link("review"), "Review"] : [link("result"), badge(state, title)],
    DATA.tests.length > 0 && [link("tests"), count(DATA.tests.length, "test")],
    [link("runs"), count(DATA.runs.length, "run")],
  ];
  const toLink = (selector, [href, words]) => h(selector, { href, "aria-current": isHere(href) }, words);
  return [
    tabs.filter(Boolean).map((tab) => toLink("a", tab)),
    extra
      .filter(([href]) => extra.length <= MAX_EXTRA_TABS || isHere(href))
      .map((tab) => toLink("a.extra", tab)),
  ];
}

function render() {
  rememberPlace();
  view = viewAt(location.hash);
  keys = [...view.keys, ...COMMON_KEYS];
  setChildren(document.getElementById("tabs"), tabLinks());
  setChildren(
    document.getElementById("keys"),
    keys.map(([, label, words]) => h("span", h("kbd", label), words)),
  );
  setChildren(document.getElementById("view"), view.body);
  document.getElementById("view").scrollTop = 0;
  document.title = `${escapeHidden(view.title)} · replay-harness`;
  if (view.query != null && view.query !== searchBox.value) searchBox.value = view.query;
  view.resized?.();
  view.shown?.();
  restorePlace();
}

// Saves the theme if one is given, and returns the saved theme. A browser may deny storage to a local file,
// in which case the choice lasts only until the page is closed.
function storedTheme(theme) {
  try {
    if (theme) localStorage.setItem("harness-theme", theme);
    return localStorage.getItem("harness-theme");
  } catch {
    return null;
  }
}

function switchTheme() {
  const root = document.documentElement;
  const isDark = root.dataset.theme
    ? root.dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  storedTheme((root.dataset.theme = isDark ? "light" : "dark"));
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target === searchBox) {
    if (event.key === "Enter") document.querySelector("a.hit")?.click();
    if (event.key === "ArrowDown") document.querySelector("a.hit")?.focus();
    if (event.key === "Enter" || event.key === "Escape") searchBox.blur();
    return;
  }
  const action = keys.find(([names]) => names.includes(event.key))?.[3];
  if (action) event.preventDefault();
  action?.(event.key);
}

searchBox.addEventListener("input", () => {
  const how = location.hash.startsWith("#/search") ? "replaceState" : "pushState";
  history[how](null, "", link("search", searchBox.value));
  render();
});
document.getElementById("theme").addEventListener("click", switchTheme);
addEventListener("keydown", onKey);
addEventListener("hashchange", render);
addEventListener("resize", () => view.resized?.());
history.scrollRestoration = "manual";
if (storedTheme()) document.documentElement.dataset.theme = storedTheme();
render();
