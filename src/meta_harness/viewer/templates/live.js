// The run and its cost are cheap to ask for. The whole overview is not, so it is fetched only when the store has changed.
const COST_MS = 2000, OVERVIEW_MS = 10000;
const parser = new DOMParser();
let shown = document.getElementById("cost").dataset.stamp, fetchedAt = 0;

async function swap(address, ...ids) {
  const reply = await fetch(address);
  if (!reply.ok) throw new Error(reply.statusText);
  const fresh = parser.parseFromString(await reply.text(), "text/html");
  if (ids.includes("overview")) savePlace();
  for (const id of ids) {
    const [old, now] = [document, fresh].map(page => page.getElementById(id));
    // Replacing what has not changed would drop the reader's selection.
    if (!old.isEqualNode(now)) old.replaceWith(now);
  }
  if (ids.includes("overview")) restorePlace();
  return document.getElementById("cost").dataset.stamp;
}

async function refresh() {
  try {
    if (!document.hidden && await swap("./live", "run", "cost") !== shown && Date.now() - fetchedAt > OVERVIEW_MS) {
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
