// Keeps the reader's place. The panels that were opened or shut go in the address, so a link carries them too.
// Scroll positions depend on the window, so they go in the history's entry.
const SAVE_MS = 400;
const panels = () => [...document.querySelectorAll("details")].map((panel, n) => [panel.id || `_${n}`, panel]);
const boxes = () => [document.scrollingElement, ...document.querySelectorAll(".scroll, .text, .given, .answer")];
const servedOpen = new WeakMap();
let pendingSave;

function savePlace() {
  clearTimeout(pendingSave);
  const changed = new URLSearchParams();
  for (const [key, panel] of panels()) {
    if (panel.open !== servedOpen.get(panel)) changed.append(panel.open ? "open" : "shut", key);
  }
  const scrolled = boxes().map((box, n) => [n, box.scrollLeft, box.scrollTop]).filter(([, x, y]) => x || y);
  const anchor = location.hash.includes("=") ? "" : location.hash;
  const fragment = changed.size ? `#${changed}` : anchor;
  history.replaceState({ scrolled }, "", location.pathname + location.search + fragment);
}

function restorePlace() {
  const changed = new URLSearchParams(location.hash.slice(1));
  for (const [key, panel] of panels()) {
    if (!servedOpen.has(panel)) servedOpen.set(panel, panel.open);
    if (changed.has("open", key) || changed.has("shut", key)) panel.open = changed.has("open", key);
  }
  const target = location.hash && document.getElementById(location.hash.slice(1));
  for (let at = target; at; at = at.parentElement) if (at.matches("details")) at.open = true;
  const all = boxes();
  for (const [n, x, y] of history.state?.scrolled ?? []) all[n]?.scrollTo(x, y);
  if (!history.state && target) target.scrollIntoView();
}

restorePlace();
addEventListener("hashchange", restorePlace);
// Only a reader's own toggle is saved: one of `restorePlace` would come before the browser has scrolled.
addEventListener("click", event => event.target.closest("a, button") ? savePlace() : event.target.closest("summary") && setTimeout(savePlace), true);
addEventListener("scroll", () => {
  clearTimeout(pendingSave);
  pendingSave = setTimeout(savePlace, SAVE_MS);
}, true);
addEventListener("keydown", event => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.form?.requestSubmit();
});
