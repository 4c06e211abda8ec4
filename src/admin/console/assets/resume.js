// Loads the page of a signed-in operator. The browser's own request for it lacked the session's
// header, so the server sent an empty one.

import { save } from "./files.js";
import { sleep } from "./request.js";
import { fetchInSession } from "./session.js";

const RETRY_MS = 1000;

export async function resume() {
  const empty = document.getElementById("resume");
  while (empty) {
    try {
      return await load(empty);
    } catch {
      document.getElementById("connection")?.replaceChildren("Lost the connection to the server. Trying again…");
      await sleep(RETRY_MS);
    }
  }
}

/** @param {HTMLElement} empty */
async function load(empty) {
  const response = await fetchInSession(location.href);
  if (response.headers.has("Content-Disposition")) {
    await save(response, "download");
    empty.replaceChildren("The file has been downloaded.");
    return;
  }
  const textContent = await response.text();
  if (response.headers.get("Content-Type") === "application/json") {
    empty.replaceChildren(Object.assign(document.createElement("pre"), { textContent }));
    return;
  }
  const page = new DOMParser().parseFromString(textContent, "text/html");
  if (!page.querySelector("main")) throw new Error("a proxy has answered in the console's place");
  if (response.redirected) history.replaceState(null, "", response.url);
  page.querySelector("noscript")?.remove();
  document.title = page.title;
  document.body.replaceWith(page.body);
  const target = document.getElementById(location.hash.slice(1));
  target?.scrollIntoView();
  const focused = target ?? document.querySelector("[autofocus]");
  if (focused instanceof HTMLElement) focused.focus();
}
