// Keeps the parts marked data-live up to date. Every page also works without scripts.

const SILENT_MS = 4000; // a server that takes longer than this is reported
const TOUCH_HOLDS_MS = 5000;

const chip = document.getElementById("live");
const offline = document.getElementById("offline");
let paused = false;
let pointed = null;
let touchedAt = -Infinity;
let updatedAt = new Date();
let isHeld = false;
let requests = 0;
let shownRequest = 0; // an answer that a later one has overtaken is dropped

export const parse = (html) => new DOMParser().parseFromString(html, "text/html");

function showState() {
  const [tone, label] = !offline.hidden ? ["bad", "Offline"]
    : document.getElementById("outage") ? ["bad", "Stopped"]
    : paused ? ["open", "Paused"]
    : isHeld ? ["open", "Held"]
    : ["good", "Live"];
  chip.hidden = !document.body.dataset.every;
  chip.className = `status ${tone}`;
  chip.textContent = label;
  document.body.classList.toggle("stale", !offline.hidden);
}

function reportSilence() {
  const time = updatedAt.toISOString().slice(11, 19);
  offline.textContent = `The server does not answer. This page is as it was at ${time} UTC.`;
  offline.hidden = false;
  showState();
}

// The rows of a list must not move under the reader's pointer, finger, focus or selection.
function isInUse(list) {
  const selection = getSelection();
  return (
    list.contains(pointed) ||
    list.querySelector("tr :focus-visible") ||
    (!selection.isCollapsed && selection.containsNode(list, true)) ||
    performance.now() - touchedAt < TOUCH_HOLDS_MS ||
    (scrollY > 0 && list.getBoundingClientRect().top < 0)
  );
}

const rowsOf = (list) => [...list.querySelectorAll("tr[id], article[id]")];

// Change `old` in place, which keeps the focus, what was typed and what was unfolded.
function patch(old, fresh, mayHold) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.data = fresh.data);
  if (mayHold && old.matches("[data-list]") && isInUse(old)) return patchRowsInPlace(old, fresh);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const unused = Map.groupBy(old.childNodes, (node) => node.id || node.nodeName);
  const pairs = [...fresh.childNodes].map((node) => [unused.get(node.id || node.nodeName)?.shift(), node]);
  for (const node of [...unused.values()].flat()) node.remove();
  pairs.forEach(([kept, node], place) => {
    const wanted = kept ?? node;
    if (kept) patch(kept, node, mayHold);
    if (old.childNodes[place] !== wanted) old.insertBefore(wanted, old.childNodes[place] ?? null);
  });
}

function patchRowsInPlace(list, fresh) {
  const [rows, freshRows] = [rowsOf(list), rowsOf(fresh)];
  isHeld ||= String(rows.map((row) => row.id)) !== String(freshRows.map((row) => row.id));
  for (const row of rows) {
    const freshRow = freshRows.find(({ id }) => id === row.id);
    if (freshRow) patch(row, freshRow, true);
  }
}

// With `force`, the page is updated even if it is paused or in use.
export async function refresh(force = false) {
  const shown = [...document.querySelectorAll("[data-content]")].map((each) => each.dataset.content);
  const [silence, number] = [setTimeout(reportSilence, SILENT_MS), ++requests];
  try {
    const response = await fetch(location.origin + location.pathname + location.search, {
      headers: { "Routebook-Shown": [...new Set(shown)].join(" ") },
      signal: AbortSignal.timeout(30000),
    });
    const page = parse(await response.text());
    if (!page.getElementById("main")) throw new Error(response.statusText);
    if (number < shownRequest && !force) return;
    shownRequest = number;
    // Erased text goes at once, also from a page that is paused or held.
    for (const sequence of response.headers.get("Routebook-Erased")?.match(/\d+/g) ?? []) {
      for (const each of document.querySelectorAll(`[data-content="${sequence}"]`)) {
        each.outerHTML = '<i class="faint">erased</i>';
      }
    }
    isHeld = false;
    const focused = document.activeElement;
    for (const fresh of page.querySelectorAll(paused && !force ? "[data-live=always]" : "[data-live]")) {
      patch(document.getElementById(fresh.id), fresh, !force);
    }
    if (focused !== document.activeElement) focused.focus({ preventScroll: true }); // a move blurs it
    if (!paused) updatedAt = new Date();
    offline.hidden = true;
    showState();
  } catch {
    reportSilence();
  } finally {
    clearTimeout(silence);
  }
}

async function keepFresh() {
  let tookMs = 0;
  while (document.body.dataset.every) {
    const waitMs = Math.max(document.body.dataset.every, Math.min(5 * tookMs, 10000));
    await new Promise((resume) => setTimeout(resume, waitMs));
    if (document.hidden) continue;
    const began = performance.now();
    await refresh();
    tookMs = offline.hidden ? performance.now() - began : 0;
  }
}

document.addEventListener("pointerover", ({ pointerType, target }) => {
  pointed = pointerType === "mouse" ? target.closest("a, button, [data-item]") : null;
});
document.addEventListener("pointerout", () => (pointed = null));
document.addEventListener("touchstart", () => (touchedAt = performance.now()));
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && document.body.dataset.every) refresh();
});
chip.addEventListener("click", () => {
  paused = !paused && !isHeld;
  showState();
  if (!paused) refresh(true);
});

showState();
keepFresh();
