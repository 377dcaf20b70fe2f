// The cost is cheap to ask for. The whole overview is not, so it is fetched only when the store has changed.
const COST_MS = 2000, OVERVIEW_MS = 10000;
const parser = new DOMParser();
let shown = document.getElementById("cost").dataset.stamp, fetchedAt = 0;

async function swap(address, id) {
  const reply = await fetch(address);
  if (!reply.ok) throw new Error(reply.statusText);
  const fresh = parser.parseFromString(await reply.text(), "text/html").getElementById(id);
  if (id === "overview") savePlace();
  document.getElementById(id).replaceWith(fresh);
  if (id === "overview") restorePlace();
  return document.getElementById("cost").dataset.stamp;
}

async function refresh() {
  try {
    if (!document.hidden && await swap("./live", "cost") !== shown && Date.now() - fetchedAt > OVERVIEW_MS) {
      shown = await swap(`./${location.search}`, "overview");
      fetchedAt = Date.now();
    }
    document.body.classList.remove("offline");
  } catch {
    document.body.classList.add("offline");
  }
  setTimeout(refresh, COST_MS);
}
setTimeout(refresh, COST_MS);
