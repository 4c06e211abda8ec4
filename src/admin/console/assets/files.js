// Fetches images and downloads, since the browser's own requests lack the session's header.

import { fetchInSession, hasSession } from "./session.js";

/** How long the browser has to begin saving a download. */
const SAVE_MS = 60_000;

export function handleFiles() {
  if (!hasSession()) return;
  document.addEventListener("error", ({ target }) => target instanceof HTMLImageElement && loadImage(target), true);
  for (const image of document.images) {
    if (image.complete && image.naturalWidth === 0) loadImage(image);
  }

  document.addEventListener("click", async (event) => {
    const link = event.target instanceof Element && event.target.closest("a[download]");
    if (!(link instanceof HTMLAnchorElement) || link.origin !== location.origin) return;
    event.preventDefault();
    try {
      const response = await fetchInSession(link.href);
      if (response.ok) await save(response, link.download);
      // That page says what is wrong.
      else location.assign(link.href);
    } catch {
      alert("The download was broken off.");
    }
  });
}

/** @param {HTMLImageElement} image */
async function loadImage(image) {
  const source = image.src;
  if (source.startsWith("data:")) return;
  try {
    const response = await fetchInSession(source);
    if (!response.ok) return;
    // Unlike a blob's URL, a data URL gives an SVG file no access to the console's origin.
    const content = await dataUrl(await response.blob());
    if (image.src === source) image.src = content;
  } catch {
    // The image stays broken, and the page's refresh reports a lost connection.
  }
}

/**
 * Saves a file under the name that the server gives, or else under `fallback`.
 * @param {Response} response
 * @param {string} fallback
 */
export async function save(response, fallback) {
  const disposition = response.headers.get("Content-Disposition") ?? "";
  const exact = disposition.match(/filename\*=UTF-8''([^;]+)/)?.[1];
  const name = exact ? decodeURIComponent(exact) : disposition.match(/filename="([^"]+)"/)?.[1];
  const href = URL.createObjectURL(new Blob([await response.blob()], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name ?? fallback }).click();
  setTimeout(() => URL.revokeObjectURL(href), SAVE_MS);
}

/**
 * @param {Blob} file
 * @returns {Promise<string>}
 */
export function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = reject;
    reader.readAsDataURL(file);
  });
}
