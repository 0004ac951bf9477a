// Posts forms without leaving the page, so that Back keeps working and the reader keeps their place.

import { focus } from "./keys.js";
import { parse, refresh } from "./live.js";

const KEY = "routebook-owner-key"; // in localStorage, which unlike a cookie is for this port only
const signIn = document.getElementById("sign-in");
const toast = document.getElementById("toast");
let isActing = false;

// Only what must be escaped is: percent-encoding would make a Korean text three times as long.
function post(form, fields) {
  const escaped = (text) => text.replace(/[%&+=]/g, encodeURIComponent);
  return fetch(location.origin + form.getAttribute("action"), {
    method: "POST",
    headers: { "Content-Type": "application/x-www-form-urlencoded" },
    body: [...fields].map((pair) => pair.map(escaped).join("=")).join("&"),
  });
}

function tell(text, tone) {
  Object.assign(toast, { textContent: text, className: `notice ${tone}`, hidden: false });
}

async function tryText(form) {
  const response = await post(form, new FormData(form));
  const page = parse(await response.text());
  for (const id of ["notices", "answer"]) {
    document.getElementById(id).replaceChildren(...(page.getElementById(id)?.childNodes ?? []));
  }
  if (response.status === 413) tell("This text is too long: a task holds at most 1 MiB.", "bad");
  else if (!page.getElementById("main")) throw new Error(response.statusText);
}

async function askForKey() {
  const input = signIn.querySelector("input");
  signIn.returnValue = input.value = "";
  signIn.showModal();
  await new Promise((resume) => signIn.addEventListener("close", resume, { once: true }));
  if (signIn.returnValue) localStorage.setItem(KEY, input.value);
  return Boolean(signIn.returnValue);
}

async function act(form, submitter) {
  const fields = new FormData(form, submitter);
  const next = form.closest("[data-item]")?.nextElementSibling?.id;
  if (signIn) fields.set("key", localStorage.getItem(KEY) ?? "");
  const response = await post(form, fields);
  if (response.status === 403 && signIn) {
    if (fields.get("key")) tell("That key is not this server's.", "bad");
    localStorage.removeItem(KEY);
    return (await askForKey()) && act(form, submitter);
  }
  const name = response.headers.get("Content-Disposition")?.match(/"(.*)"/)[1];
  if (name) {
    const href = URL.createObjectURL(await response.blob());
    return Object.assign(document.createElement("a"), { href, download: name }).click();
  }
  const page = parse(await response.text());
  const said = page.querySelector("#outcome, #error") ?? page.body;
  tell(said.textContent, response.ok ? "good" : "bad");
  if (!response.ok) return;
  form.reset();
  await refresh(true);
  const following = document.getElementById(next)?.querySelector("[data-row]");
  focus(following ?? document.querySelector("[data-item] [data-row]"));
}

document.addEventListener("submit", async (event) => {
  const { target: form, submitter } = event;
  if (form.getAttribute("method") !== "post") return;
  event.preventDefault();
  if (isActing) return;
  isActing = toast.hidden = true;
  try {
    await (form.matches(".try") ? tryText(form) : act(form, submitter));
  } catch {
    tell("The server did not answer, so this may not have been done.", "bad");
  } finally {
    isActing = false;
  }
});
toast.addEventListener("click", () => (toast.hidden = true));
