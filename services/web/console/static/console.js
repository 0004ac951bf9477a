// Keeps the parts marked data-live fresh, and adds a few keys. Every page works without it.

const button = document.getElementById("live");
const served = new Map();
let paused = false;
let pointed = null;

function show(state, label) {
  button.hidden = !document.body.dataset.every;
  button.className = `status ${state}`;
  button.textContent = label;
}

// Nothing moves under the reader's pointer, focus or selection.
function isInUse(part) {
  const selection = getSelection();
  return (
    part.contains(pointed) ||
    part.querySelector(":focus-visible") ||
    (!selection.isCollapsed && selection.containsNode(part, true))
  );
}

async function refresh() {
  const response = await fetch(location.origin + location.pathname + location.search, {
    signal: AbortSignal.timeout(60000),
  });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!page.getElementById("main")) throw new Error(response.statusText);
  if (paused) return;
  let held = false;
  for (const fresh of page.querySelectorAll("[data-live]")) {
    const part = document.getElementById(fresh.id);
    const html = fresh.innerHTML;
    if (served.get(part.id) === html) continue;
    if (isInUse(part)) {
      held = true;
      continue;
    }
    served.set(part.id, html);
    part.replaceChildren(...fresh.childNodes);
  }
  if (response.ok && !held) document.body.dataset.every = page.body.dataset.every;
  show(held ? "open" : "good", held ? "Held" : "Live");
}

async function keepFresh() {
  let tookMs = 0;
  while (document.body.dataset.every) {
    const waitMs = Math.max(document.body.dataset.every, Math.min(5 * tookMs, 60000));
    await new Promise((resume) => setTimeout(resume, waitMs));
    if (paused || document.hidden) continue;
    const began = performance.now();
    try {
      await refresh();
      tookMs = performance.now() - began;
    } catch {
      show("bad", "Offline");
    }
  }
}

function step(by) {
  const rows = [...document.querySelectorAll("[data-row]")];
  const place = rows.indexOf(document.activeElement);
  rows[place < 0 ? 0 : place + by]?.focus({ focusVisible: true });
}

const keys = {
  "/": () => document.getElementById("find")?.select(),
  j: () => step(1),
  k: () => step(-1),
  p: () => button.click(),
};

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (key === "Escape") return target.blur();
  if (target.matches("textarea") && key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    return target.form.requestSubmit();
  }
  if (target.matches("input, select, textarea") || event.ctrlKey || event.metaKey || event.altKey) {
    return;
  }
  if (Object.hasOwn(keys, key)) {
    event.preventDefault();
    keys[key]();
  }
});

document.addEventListener("pointerover", ({ pointerType, target }) => {
  pointed = pointerType === "mouse" ? target.closest("a") : null;
});
document.addEventListener("pointerout", () => (pointed = null));

button.addEventListener("click", () => {
  paused = !paused;
  show(paused ? "open" : "good", paused ? "Paused" : "Live");
});

for (const part of document.querySelectorAll("[data-live]")) served.set(part.id, part.innerHTML);
const box = document.querySelector("textarea");
box?.setSelectionRange(box.value.length, box.value.length);
show("good", "Live");
keepFresh();
