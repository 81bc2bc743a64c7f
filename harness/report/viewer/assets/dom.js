// Building elements. Text only ever becomes a text node, so nothing recorded is read as markup.

// What a reader could not see, or what would reorder the words around it.
const UNSEEN = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

function visible(text) {
  return String(text).replace(UNSEEN, (found) => {
    const code = found.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

function nodes(children) {
  const present = children.flat(Infinity).filter((child) => child != null && child !== false);
  return present.map((child) => (child instanceof Node ? child : visible(child)));
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  for (const node of nodes(children)) element.append(node);
  return element;
}

// h("a.chip.bad", {href}, "text"). The attributes may be left out.
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  const element = fill(document.createElement(tag), attributes, children);
  element.classList.add(...classes.filter(Boolean));
  return element;
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function put(element, ...children) {
  element.replaceChildren();
  fill(element, {}, children);
}

function patternOf(query) {
  return new RegExp(`(${query.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")})`, "i");
}

function marked(text, query) {
  if (!query) return text;
  return text.split(patternOf(query)).map((piece, place) => (place % 2 ? h("mark", piece) : piece));
}

// Its content is built when it is first opened.
function folded(label, build) {
  const toggle = () => details.children.length === 1 && fill(details, {}, [build()]);
  const details = h("details", { toggle }, h("summary", label));
  return details;
}

function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

function figure(number) {
  return number == null ? "unknown" : number.toLocaleString("en");
}

function dollars(amount) {
  if (amount == null) return "unknown";
  const places = amount ? Math.min(20, Math.max(4, 3 - Math.floor(Math.log10(amount)))) : 2;
  return "$" + amount.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: places });
}

function when(time) {
  return new Date(time).toLocaleString("sv");
}

// Each state has a sign of its own, so that colour is never the only difference.
const STATES = {
  pass: ["good", "✓"],
  completed: ["good", "✓"],
  recovered: ["good", "✓"],
  "failed cleanly": ["calm", "○"],
  "failed half-way": ["warn", "◐"],
  stopped: ["calm", "■"],
  degraded: ["warn", "▽"],
  escalated: ["warn", "↑"],
  inconclusive: ["odd", "?"],
  failed: ["bad", "!"],
  fail: ["fatal", "✕"],
  hung: ["fatal", "∞"],
  died: ["fatal", "†"],
  running: ["busy", "►"],
};

function look(state) {
  return Object.hasOwn(STATES, state) ? STATES[state] : ["plain", "–"];
}

function badge(state, words = state) {
  const [tone, sign] = look(state);
  return h(`span.badge.${tone}`, { "data-state": state }, `${sign} ${words}`);
}

function facts(pairs) {
  const known = pairs.filter(([, value]) => value != null && value !== false);
  return h(
    "dl.facts",
    known.map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
}
