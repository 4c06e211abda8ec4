// Keeps the page up to date, and says so when it cannot.

import { handleFiles } from "./files.js";
import { handleForms } from "./forms.js";
import { morph } from "./morph.js";
import { enableButtons, request, sleep } from "./request.js";
import { resume } from "./resume.js";
import { followTimelines } from "./timeline.js";

const RETRY_MS = 1000;

/** A page that is slow to make is asked for less often: the pause is at least this many times its cost. */
const REST_FACTOR = 3;

/** Ends the pause before the next refresh. */
let wake = () => {};

/** Whether the window follows the end of a conversation as it grows. */
let followsEnd = false;

/** @param {HTMLElement} main */
async function keepFresh(main) {
  let pause = Number(main.dataset.refresh);
  let woken = nextWake();
  while (main.dataset.refresh) {
    await Promise.race([sleep(pause), woken]);
    woken = nextWake();
    if (document.hidden) continue;
    const start = performance.now();
    const problem = await refresh(main).catch(() => "Lost the connection to the server.");
    const banner = document.getElementById("connection");
    const notice = problem && `${problem} This page may be out of date. Trying again…`;
    if (banner && banner.textContent !== notice) banner.textContent = notice;
    pause = problem ? RETRY_MS : Math.max(Number(main.dataset.refresh), REST_FACTOR * (performance.now() - start));
  }
}

function nextWake() {
  return new Promise((resolve) => {
    wake = () => resolve(undefined);
  });
}

/**
 * Returns what went wrong, or an empty string.
 * @param {HTMLElement} main
 */
async function refresh(main) {
  const { response, page } = await request(location.href);
  const fresh = page.querySelector("main");
  if (response.status === 401 || response.status === 403 || (fresh && response.redirected)) location.reload();
  else if (!fresh) return "Lost the connection to the server.";
  else if (response.status === 503 || response.status === 429) return "The server is unavailable.";
  else {
    document.title = page.title;
    morph(main, fresh);
    followTimelines();
  }
  return "";
}

await resume();
handleFiles();
handleForms((form) => {
  if (form.matches(".sign-in, .account")) location.reload();
  followsEnd = form.matches(".conversation form");
  wake();
});
enableButtons(document);
document.addEventListener("visibilitychange", () => wake());

const conversation = document.querySelector(".conversation");
if (conversation) {
  const root = document.documentElement;
  let lastTop = 0;
  followsEnd = root.scrollHeight <= innerHeight;
  addEventListener("scroll", () => {
    if (root.scrollHeight - scrollY - innerHeight < 40) followsEnd = true;
    else if (scrollY < lastTop) followsEnd = false;
    lastTop = scrollY;
  });
  new ResizeObserver(() => followsEnd && scrollTo(0, root.scrollHeight)).observe(document.body);
}

followTimelines();
const main = document.querySelector("main");
if (main) keepFresh(main);
