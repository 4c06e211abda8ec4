// Keeps the operator's sealed key, which only the session's cookie opens. Unlike a cookie, this
// storage is closed to the other ports of the host.

const HEADER = "A2ad-Session";
const NONE = "none";

/** Consoles under different path prefixes of one origin have their own sessions. */
const NAME = `a2ad-session ${new URL(".", location.href).pathname}`;

function sealedKey() {
  try {
    return localStorage.getItem(NAME) ?? NONE;
  } catch {
    // The browser blocks storage, which a console without sign-in does not need.
    return NONE;
  }
}

export function hasSession() {
  return sealedKey() !== NONE;
}

/**
 * Fetches from the console as the operator, and follows a sign-in or sign-out in the answer.
 * @param {string} url
 * @param {RequestInit} [options]
 */
export async function fetchInSession(url, options = {}) {
  const headers = { ...options.headers, [HEADER]: sealedKey() };
  const response = await fetch(url, { ...options, headers, mode: "same-origin" });
  const sealed = response.headers.get(HEADER);
  if (sealed === NONE) localStorage.removeItem(NAME);
  else if (sealed) localStorage.setItem(NAME, sealed);
  return response;
}
