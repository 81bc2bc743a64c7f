// Remembers the reader's place in each view, so that Back returns to it: folds, scrolling and focus.

const places = new Map();
let currentPlace = null;

function scrollingElements() {
  return [...document.querySelectorAll("#view, #view .scroll, #view .timeline, #view .detail")];
}

function focusableElements() {
  return [...document.querySelectorAll("#view :is(a, input, button, summary)")];
}

// Call this while the view that is being left is still on the screen.
function rememberPlace() {
  places.set(currentPlace, {
    open: [...document.querySelectorAll("#view details")].map((details) => details.open),
    scrolls: scrollingElements().map((element) => [element.scrollLeft, element.scrollTop]),
    focus: focusableElements().indexOf(document.activeElement),
  });
}

// Call this once the new view is there. Each entry of the browser's history gets a name of its own.
function restorePlace() {
  if (!history.state?.place) history.replaceState({ place: `${Date.now()} ${Math.random()}` }, "");
  currentPlace = history.state.place;
  const place = places.get(currentPlace);
  if (!place) return;
  place.open.forEach((isOpen, position) => {
    if (isOpen) unfold(document.querySelectorAll("#view details")[position]);
  });
  focusableElements()[place.focus]?.focus({ preventScroll: true });
  scrollingElements().forEach((element, position) =>
    element.scrollTo(...(place.scrolls[position] ?? [0, 0])),
  );
}

// Changes the address without leaving the view.
function replaceAddress(hash) {
  if (hash !== location.hash) history.replaceState(history.state, "", hash);
}
