// Sends the forms that change something, and opens their confirmations.

import { dataUrl } from "./files.js";
import { request } from "./request.js";

/** @type {WeakSet<HTMLFormElement>} */
const sending = new WeakSet();

/** @param {(form: HTMLFormElement) => void} onChange Is called when a form has changed what this page shows. */
export function handleForms(onChange) {
  document.addEventListener("submit", async (event) => {
    const form = event.target;
    if (!(form instanceof HTMLFormElement) || form.method !== "post") return;
    event.preventDefault();
    if (sending.has(form)) return;
    sending.add(form);
    if (await submit(form)) onChange(form);
    sending.delete(form);
  });

  document.addEventListener("click", ({ target }) => {
    if (!(target instanceof HTMLElement)) return;
    const dialog = document.getElementById(target.dataset.opens ?? "");
    if (dialog instanceof HTMLDialogElement) dialog.showModal();
    if ("closes" in target.dataset) target.closest("dialog")?.close();
    const text = document.getElementById("text");
    if ("example" in target.dataset && text instanceof HTMLTextAreaElement) {
      text.value = target.textContent;
      text.focus();
    }
  });

  document.addEventListener("keydown", (event) => {
    const { target, key } = event;
    if (!(target instanceof Element) || event.isComposing) return;
    if (key === "Enter" && !event.shiftKey && target instanceof HTMLTextAreaElement) {
      event.preventDefault();
      target.form?.requestSubmit();
    } else if (key === "/" && !event.ctrlKey && !event.metaKey && !target.matches("input, textarea, select")) {
      event.preventDefault();
      document.getElementById("search")?.focus();
    }
  });
}

/**
 * Shows the server's answer in the form, or goes where it says. Returns whether this page has changed.
 * @param {HTMLFormElement} form
 */
async function submit(form) {
  const output = form.querySelector("output");
  /** @param {string} textContent */
  const complain = (textContent) =>
    output?.replaceChildren(
      Object.assign(document.createElement("p"), { className: "problem", role: "alert", textContent }),
    );
  const picker = form.querySelector("input[type=file]");
  const file = picker instanceof HTMLInputElement ? picker.files?.[0] : undefined;
  const limit = Number(picker?.getAttribute("data-limit"));
  if (file && file.size > limit) {
    complain(`This file is larger than the server's limit of ${limit.toLocaleString("en")} bytes for a request.`);
    return false;
  }
  const dialog = form.closest("dialog");
  const opener = dialog?.previousElementSibling;
  output?.replaceChildren();
  try {
    const { response, page } = await request(form.action, await fields(form));
    if (!response.ok) {
      complain(page.querySelector(".problem")?.textContent ?? `The request failed with status ${response.status}.`);
      return false;
    }
    const next = response.headers.get("A2ad-Location");
    if (next && new URL(next, location.href).href.split("#")[0] !== location.href.split("#")[0]) {
      location.assign(next);
      return false;
    }
    form.reset();
    if (response.status === 204) {
      dialog?.close();
      // A refresh may have removed the dialog already, and then closing it does not return the focus.
      if (opener instanceof HTMLElement) opener.focus();
    } else output?.replaceChildren(...page.body.children);
    return true;
  } catch {
    complain("The server did not answer, so this may or may not have been done.");
    return false;
  }
}

/** @param {HTMLFormElement} form */
async function fields(form) {
  /** @type {Record<string, string>} */
  const fields = {};
  for (const [name, value] of new FormData(form)) {
    if (typeof value === "string") fields[name] = value;
    else Object.assign(fields, { [name]: await base64(value), filename: value.name, mediaType: value.type });
  }
  return fields;
}

/** @param {Blob} file */
async function base64(file) {
  return (await dataUrl(file)).split(",")[1] ?? "";
}
