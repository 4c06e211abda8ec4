// Requests to the server, which renders all that the console shows.

import { fetchInSession } from "./session.js";

/** A page that takes longer than this counts as a lost connection. */
const TIMEOUT_MS = 15_000;

/**
 * Gets `url`, or posts `form` to it. The header proves that the console's own script is asking.
 * @param {string} url
 * @param {Record<string, string>} [form]
 */
export async function request(url, form) {
  const headers = { "A2ad-Console": "1" };
  const response = await fetchInSession(
    url,
    form
      ? { method: "POST", headers: { ...headers, "Content-Type": "application/json" }, body: JSON.stringify(form) }
      : { headers, signal: AbortSignal.timeout(TIMEOUT_MS) },
  );
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  enableButtons(page);
  return { response, page };
}

/**
 * The server disables the buttons that need this script, so that none is pressed before it runs.
 * @param {Document} page
 */
export function enableButtons(page) {
  for (const button of page.querySelectorAll("button")) button.disabled = false;
}

/** @param {number} milliseconds */
export function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}
