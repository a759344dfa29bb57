// The server renders everything. An element with data-source is filled from that address when its
// fold opens, when its pager is used, and when its conversation changes.
const POLL_MS = 1000;
const status = document.getElementById("status");
const asServed = new WeakMap();
const latestFill = new WeakMap();

const parsed = (html) => new DOMParser().parseFromString(html, "text/html").body;
const contentOf = (fold) => fold.querySelector(":scope > [data-source]");

async function get(url) {
  const response = await fetch(url);
  const text = await response.text();
  if (!response.ok) throw new Error(parsed(text).querySelector("[role=alert]")?.textContent ?? text);
  return text;
}

function report(error) {
  status.textContent = error ? `Not live: ${error.message}` : "live";
  status.className = error ? "broken" : "live";
}

// Leaves alone each row that is as it was, so that a selection or an open fold survives.
function merge(container, fresh) {
  const held = new Map([...container.children].map((row) => [row.dataset.key, row]));
  const rows = [...fresh.children].map((row) => {
    const html = row.outerHTML;
    const old = row.dataset.key && held.get(row.dataset.key);
    if (old && asServed.get(old) === html) return old;
    if (old?.matches("details")) {
      old.firstElementChild.replaceWith(row.firstElementChild);
      row = old;
    }
    asServed.set(row, html);
    return row;
  });
  for (const row of [...container.children]) if (!rows.includes(row)) row.remove();
  rows.forEach((row, place) => {
    if (container.children[place] !== row) container.insertBefore(row, container.children[place] ?? null);
  });
}

async function fill(container) {
  const answer = get(container.dataset.source);
  latestFill.set(container, answer);
  const html = await answer;
  if (latestFill.get(container) !== answer) return;
  merge(container, parsed(html));
  await Promise.all([...container.querySelectorAll(":scope > .steps[open]")].map(contentOf).map(fill));
}

async function catchUp(marker) {
  const { poll, stamp, stay, follow } = marker.dataset;
  const container = marker.parentElement;
  const latest = await get(`${poll}&cursor=${stamp.split("_")[0]}`);
  if (latest === stamp || !marker.isConnected || container.ariaBusy) return;
  const atEnd = scrollY > 0 && innerHeight + scrollY >= document.body.scrollHeight - 40;
  const follows = follow && atEnd && !container.closest("details");
  container.dataset.source = follows ? follow : stay;
  await fill(container);
  container.querySelector(":scope > [data-poll]").dataset.stamp = latest;
  if (follows) scrollTo(0, document.body.scrollHeight);
}

async function poll() {
  const markers = [...document.querySelectorAll("[data-poll]")];
  const watched = markers.filter((marker) => !document.hidden && !marker.closest("details:not([open])"));
  await Promise.all(watched.map(catchUp)).then(() => report(), report);
  setTimeout(poll, POLL_MS);
}

const showFocus = (within) =>
  (within.querySelector(".focus mark") ?? within.querySelector(".focus"))?.scrollIntoView({ block: "center" });

function unfold(fold) {
  fill(contentOf(fold)).then(() => showFocus(fold), report);
}

async function copy(button) {
  const text = button.closest(".bubble").querySelector(".text").textContent;
  button.textContent = await navigator.clipboard.writeText(text).then(() => "Copied", () => "Not copied");
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

function showSize(image) {
  if (image.matches?.(".file img") && image.naturalWidth) {
    image.parentElement.dataset.size = `${image.naturalWidth} × ${image.naturalHeight}`;
  }
}

document.addEventListener("load", ({ target }) => showSize(target), true);
document.addEventListener("toggle", ({ target }) => target.open && unfold(target), true);

document.addEventListener("click", ({ target }) => {
  if (target.dataset.turnTo) {
    const container = target.closest("[data-source]");
    container.dataset.source = target.dataset.turnTo;
    container.ariaBusy = true;
    fill(container).then(() => container.scrollIntoView(), report).finally(() => (container.ariaBusy = null));
  } else if (target.matches(".copy")) {
    copy(target);
  } else if (!target.closest("a") && getSelection().isCollapsed) {
    target.closest(".reply")?.querySelector(".request").click();
  }
});

if (document.querySelector("[data-poll]")) {
  for (const row of document.querySelectorAll("[data-key]")) asServed.set(row, row.outerHTML);
  document.querySelectorAll("details[open]").forEach(unfold);
  [...document.images].forEach(showSize);
  showFocus(document);
  poll();
}
