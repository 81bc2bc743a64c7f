// Helpers that build DOM elements and format values.
// Text is only ever inserted as text nodes, so recorded content is never parsed as markup.

// Control characters, and the bidirectional marks that would reorder the text around them.
const HIDDEN_CHARACTERS = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

function escapeHidden(text) {
  return String(text).replace(HIDDEN_CHARACTERS, (found) => {
    const code = found.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

function toNodes(children) {
  const present = children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
  return present.map((child) => (child instanceof Node ? child : escapeHidden(child)));
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  for (const node of toNodes(children)) element.append(node);
  return element;
}

// Creates an element, for example h("a.chip.bad", {href}, "text"). The attributes are optional.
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

function setChildren(element, ...children) {
  element.replaceChildren();
  fill(element, {}, children);
}

// Matches the query in any case, and with any white space between its words.
function searchPattern(query) {
  const escaped = query.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
  return new RegExp(`(${escaped.replace(/\s+/g, "\\s+")})`, "i");
}

function highlight(text, query) {
  if (!query) return text;
  return text.split(searchPattern(query)).map((piece, position) => (position % 2 ? h("mark", piece) : piece));
}

// Creates a <details> element whose content is built when it is first opened.
function collapsible(label, build, isOpen = false) {
  const toggle = () => details.childNodes.length === 1 && fill(details, {}, [build()]);
  const details = h("details", { toggle }, h("summary", label));
  if (isOpen) unfold(details);
  return details;
}

// Opens it at once. The browser's own event would come too late for scrolling to its content.
function unfold(details) {
  if (!details) return;
  details.open = true;
  details.dispatchEvent(new Event("toggle"));
}

function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

function formatCount(number) {
  return number == null ? "unknown" : number.toLocaleString("en");
}

function dollars(amount) {
  if (amount == null) return "unknown";
  const digits = amount ? Math.min(20, Math.max(4, 3 - Math.floor(Math.log10(amount)))) : 2;
  return "$" + amount.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: digits });
}

function formatTime(time) {
  return new Date(time).toLocaleString("sv");
}

function factList(pairs) {
  const known = pairs.filter(([, value]) => value != null && value !== false);
  return h(
    "dl.facts",
    known.map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
}
