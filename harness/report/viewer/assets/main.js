// Routing, keyboard shortcuts and the theme. The URL's hash selects the view, so every view can be linked to.

const VIEWS = new Map(
  Object.entries({ runs: runsView, run: runView, pair: pairView, sweep: sweepView, search: searchView }),
);
const searchBox = document.getElementById("search");
const COMMON_KEYS = [
  [["/"], "/", "search", () => searchBox.select()],
  [["r"], "r", "runs", () => (location.hash = link("runs"))],
  [["t"], "t", "light / dark", switchTheme],
];
let keys = [];

function notFoundView(what) {
  const body = h(
    "div.page",
    h("h1", `This page has no ${what}.`),
    h("a", { href: link("runs") }, "See all runs"),
  );
  return { title: "Not found", body, keys: [] };
}

function viewAt(hash) {
  let name, parts;
  try {
    [name, ...parts] = hash.split("/").slice(1).map(decodeURIComponent);
  } catch {
    return notFoundView(`address ${hash}`);
  }
  if (!name) return DATA.runs.length === 1 ? runView(DATA.runs[0].id) : runsView();
  return VIEWS.has(name) ? VIEWS.get(name)(...parts) : notFoundView(`address ${hash}`);
}

function render() {
  const view = viewAt(location.hash);
  const tabs = [
    [link("runs"), count(DATA.runs.length, "run")],
    ...DATA.sweeps.map((sweep, number) => [link("sweep", number), `Sweep: ${shortName(sweep.title)}`]),
  ];
  const isHere = (href) => `${view.address ?? location.hash}/`.startsWith(`${href}/`);
  setChildren(
    document.getElementById("tabs"),
    tabs.map(([href, words]) => h("a", { href, "aria-current": isHere(href) }, words)),
  );
  keys = [...view.keys, ...COMMON_KEYS];
  setChildren(
    document.getElementById("keys"),
    keys.map(([, label, words]) => h("span", h("kbd", label), words)),
  );
  setChildren(document.getElementById("view"), view.body);
  document.title = `${escapeHidden(view.title)} · replay-harness`;
  if (view.query) searchBox.value = view.query;
  view.shown?.();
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
if (storedTheme()) document.documentElement.dataset.theme = storedTheme();
render();
