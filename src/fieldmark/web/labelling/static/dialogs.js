// Questions and short notices.

import { $, button, el, fill } from "./dom.js";

let timer;

export function toast(text) {
  $("#toast").textContent = text;
  clearTimeout(timer);
  timer = setTimeout(() => fill($("#toast")), Math.max(3500, 70 * text.length));
}

/**
 * Resolves to the index of the chosen answer, or to null after Escape.
 * No answer has the focus, so an Enter that was meant for the page chooses none.
 */
export function ask(title, text, answers) {
  return new Promise((resolve) => {
    let chosen = null;
    const choice = (answer, index) => button("", answer, () => {
      chosen = index;
      dialog.close();
    });
    const dialog = el("dialog.card", { role: "alertdialog", ariaLabel: title },
      el("h2", { tabIndex: -1, autofocus: true }, title), el("p", {}, text),
      el("div.row.end", {}, answers.map(choice)));
    dialog.onclose = () => {
      dialog.remove();
      resolve(chosen);
    };
    document.body.append(dialog);
    dialog.showModal();
  });
}

/** Let a dialog close by its [data-close] buttons and by a tap beside it. */
export function dismissible(dialog) {
  let pressed;
  dialog.addEventListener("pointerdown", (event) => (pressed = event.target));
  dialog.addEventListener("click", ({ target }) => {
    if ((target === dialog && pressed === dialog) || target.closest("[data-close]")) dialog.close();
  });
  return dialog;
}

/** What stands in place of photos when there are none. */
export const emptyState = (title, text, ...actions) =>
  el("div.empty", {}, el("h2", {}, title), el("p.muted", {}, text), el("div.row", {}, ...actions));
