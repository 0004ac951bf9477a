// The keyboard: moving through a list, turning its pages, and deciding in the review queue.

const ROW_LEFT = "routebook-row";
const rows = () => [...document.querySelectorAll("[data-row]")];
const click = (selector) => document.querySelector(selector)?.click();

export const focus = (element) => element?.focus({ focusVisible: true });

function step(by) {
  const current = document.activeElement.closest("[data-item]")?.querySelector("[data-row]");
  const place = rows().indexOf(current ?? document.activeElement);
  const row = rows()[place < 0 ? 0 : place + by];
  focus(row);
  row?.closest("[data-item]")?.scrollIntoView({ block: "nearest" });
}

const keys = {
  "/": () => document.getElementById("find")?.select(),
  j: () => step(1),
  k: () => step(-1),
  "]": () => click("[rel=next]"),
  "[": () => click("[rel=prev]"),
  p: () => click("#live"),
};

// A decision's key acts only on the task that has the focus, and not again while it is held down.
function controlFor({ key, target, repeat }) {
  const controls = repeat ? [] : (target.closest("[data-item]")?.querySelectorAll("[data-key]") ?? []);
  return [...controls].find((control) => control.dataset.key === key);
}

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (key === "Escape") {
    const row = target.closest("[data-item]")?.querySelector("[data-row]");
    return row && row !== target ? focus(row) : target.blur();
  }
  if (target.matches("textarea") && key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    return target.form.requestSubmit();
  }
  if (target.matches("input, select, textarea") || event.ctrlKey || event.metaKey || event.altKey) {
    return;
  }
  const control = controlFor(event);
  if (control || Object.hasOwn(keys, key)) event.preventDefault();
  if (control) control.matches("input") ? control.focus() : control.click();
  else if (Object.hasOwn(keys, key)) keys[key]();
});

// Back returns to the row that was opened.
document.addEventListener("click", ({ target }) => {
  const row = target.closest("[data-row]");
  if (row) history.replaceState({ [ROW_LEFT]: row.href }, "");
});
addEventListener("pageshow", () => {
  const left = rows().find((row) => row.href === history.state?.[ROW_LEFT]);
  focus(left ?? document.querySelector("[data-item] [data-row]"));
});
